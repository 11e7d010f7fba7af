"""Ways in which a model may hide its gradients, written as users write them."""

import copy
import io
import warnings

import numpy
import torch
from PIL import Image, ImageFilter
from torch import nn
from torch.ao import quantization
from torch.nn import functional
from torchvision.io import decode_jpeg, encode_jpeg
from torchvision.transforms.functional import to_pil_image, to_tensor


def as_bytes(x):
    return (x.detach().permute(0, 2, 3, 1).numpy() * 255).round().astype("uint8")


def with_pillow(change):
    def step(x):
        changed = [numpy.asarray(change(Image.fromarray(each))) for each in as_bytes(x)]
        return torch.from_numpy(numpy.stack(changed)).permute(0, 3, 1, 2) / 255

    return step


def jpeg(picture):
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90)
    return Image.open(file)


def in_inference_mode(x):
    with torch.inference_mode():
        return (x + 1).log()


def in_a_buffer(x):
    buffer = torch.zeros(x.shape, dtype=torch.uint8)
    for row, image in enumerate(x):
        buffer[row] = image.mul(255).add_(0.5).clamp_(0, 255)
    buffer >>= 1
    return buffer / 127


class RoundWithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x * 255).round() / 255


def with_reversed_gradients(model, x):
    """Nothing in the forward pass shows this, so no bridge helps."""
    scores = model(x)
    if scores.requires_grad:
        scores.register_hook(torch.neg)
    return scores


def same(x):
    return x


def resized(side):
    return lambda x: functional.interpolate(x, side, mode="bilinear", antialias=True)


# Each step for images of 3x24x24, and a differentiable function that it stays close to.
STEPS = {
    "round": (lambda x: (x * 255).round() / 255, same),
    "round in place": (lambda x: (x * 255).round_().div_(255), same),
    "cast": (lambda x: (x * 255 + 0.5).to(torch.uint8) / 255, same),
    "shifts": (lambda x: ((x * 255).byte().flip(1) >> 2 << 2).float() / 255, lambda x: x.flip(1)),
    "bit mask": (lambda x: ((x * 255).int() & 0xFC) / 255, same),
    "on a limit": (lambda x: (x * 8).round().clamp(0, 8).clamp(max=8) / 8, same),
    "floor division": (lambda x: x * 255 // 4 / 64, same),
    "rounding mode": (lambda x: torch.div(x, 1 / 64, rounding_mode="floor") / 64, same),
    "remainder": (lambda x: x - x % (1 / 64), same),
    "table": (lambda x: torch.linspace(1, 0, 256)[(x * 255).long()], lambda x: 1 - x),
    "buckets": (lambda x: torch.bucketize(x, torch.linspace(0, 1, 64)) / 63, same),
    "thermometer": (
        lambda x: functional.one_hot((x * 63).long(), 64).cumsum(-1).float().mean(-1),
        lambda x: 1 - x,
    ),
    "buffer": (in_a_buffer, same),
    "detach": (lambda x: x.detach().square(), torch.square),
    "data": (lambda x: x.data.square(), torch.square),
    "deepcopy": (copy.deepcopy, same),
    "out": (lambda x: torch.mul(x, 2, out=torch.empty(x.shape)), lambda x: 2 * x),
    "no_grad": (torch.no_grad()(torch.square), torch.square),
    "inference mode": (in_inference_mode, torch.log1p),
    "no backward": (RoundWithoutBackward.apply, same),
    "side path": (lambda x: x.detach() - 1e-3 * (x - x.detach()).flip(3), same),
    "list": (lambda x: torch.tensor(x.tolist()), same),
    "numpy": (lambda x: torch.Tensor(3 * x.numpy()), lambda x: 3 * x),
    "bgr": (
        lambda x: torch.from_numpy(as_bytes(x)[..., ::-1] / [1, 2, 4]).movedim(3, 1).float(),
        lambda x: 255 * x.flip(1) / torch.tensor([1, 2, 4]).view(3, 1, 1),
    ),
    "each channel": (
        lambda x: torch.tensor(numpy.array([[c.detach().numpy() for c in each] for each in x])),
        same,
    ),
    "jpeg": (with_pillow(jpeg), same),
    "jpeg of each": (lambda x: torch.stack([to_tensor(jpeg(to_pil_image(i))) for i in x]), same),
    "torchvision's jpeg": (
        lambda x: torch.stack([decode_jpeg(encode_jpeg(i, 90)) for i in (x * 255).byte()]) / 255,
        same,
    ),
    "median": (with_pillow(lambda each: each.filter(ImageFilter.MedianFilter(3))), same),
    "resize": (with_pillow(lambda each: each.resize((32, 32), Image.BILINEAR)), resized(32)),
    "mirror": (with_pillow(lambda each: each.transpose(0)), lambda x: x.flip(3)),
    "resize and crop": (
        with_pillow(lambda each: each.resize((30, 30), Image.BILINEAR).crop((2, 4, 26, 28))),
        lambda x: resized(30)(x)[:, :, 4:28, 2:26],
    ),
    "shrink and pad": (
        with_pillow(lambda each: each.resize((20, 20), Image.BILINEAR).crop((-1, -3, 23, 21))),
        lambda x: functional.pad(resized(20)(x), (1, 3, 3, 1)),
    ),
}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=2), nn.BatchNorm2d(8))
        self.join = torch.ao.nn.quantized.FloatFunctional()
        self.head = nn.Sequential(nn.Hardswish(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 5))

    def forward(self, x):
        x = self.first(self.enter(x))
        return self.leave(self.head(self.join.add_relu(x, self.second(x))))


def quantised(kind, model, x):
    """`model` is a `Residual`, or anything else between the two stubs."""
    from torch.ao.quantization import quantize_fx

    model = copy.deepcopy(model).eval()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if kind == "dynamic":
            return quantization.quantize_dynamic(model)
        if kind == "fx":
            mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
            observed = quantize_fx.prepare_fx(model, mapping, (x,))
            observed(x)
            return quantize_fx.convert_fx(observed)
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        observed = quantization.prepare(model)
        observed(x)
        return quantization.convert(observed)
