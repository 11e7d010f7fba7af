"""Eight defences that obfuscate gradients: `evaluate` beside an adaptive attack and AutoAttack.

cifar10   a small CIFAR-10 network
resnet18  timm's ResNet-18, on ImageNet photos that it gets right without a defence

`evaluate` is told nothing about a defence. The adaptive attack is given differentiable stand-ins
that were written for each one, and shares no code with advgen. Every figure is an accuracy of the
defended model, counted here on the images that an attack returned.
"""

import copy
import io
import json
import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
from common import load_data, load_model, parser_for, peer, print_table
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import advgen

Model = Callable[[Tensor], Tensor]
DRAWS = 20  # on which a random model is scored
CIFAR_NETWORKS = "cifar10_cnn_a_mix", "cifar10_cnn_a_adv", "cifar10_resnet2b"


@dataclass
class Setting:
    network: nn.Module
    voters: list[Model]
    x: Tensor
    y: Tensor
    calibration: Tensor
    noise: float
    winners: float  # the share of a layer's activations that is kept


@dataclass
class Defence:
    model: Model
    stand_ins: list[Model]  # for the adaptive attack, which tries each
    is_random: bool = False


# The defences, as a user would write them


def jpeg(x: Tensor) -> Tensor:
    compressed = []
    for pixels in (x.detach().permute(0, 2, 3, 1).numpy() * 255).round().astype("uint8"):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=75)
        compressed.append(numpy.asarray(Image.open(file)))
    return torch.from_numpy(numpy.stack(compressed)).permute(0, 3, 1, 2) / 255


def four_bits(x: Tensor) -> Tensor:
    return ((x * 255 + 0.5).to(torch.uint8) >> 4) / 15


def windows(x: Tensor) -> Tensor:
    return (
        functional.pad(x, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4)
    )


def median_filter(x: Tensor) -> Tensor:
    return windows(x).median(-1).values


def resize_and_pad(x: Tensor) -> Tensor:
    spare = int(torch.randint(1, x.shape[2] // 8 + 1, ()))
    top, left = torch.randint(spare + 1, (2,)).tolist()
    small = functional.interpolate(x, x.shape[2] - spare, mode="bilinear")
    return functional.pad(small, (left, spare - left, top, spare - top), value=0.5)


class WinnersTakeAll(nn.Module):
    """As Xiao, Zhong and Zheng (2020) define it. `width` gives the stand-in its soft mask."""

    def __init__(self, share: float, width: float = 0.0) -> None:
        super().__init__()
        self.share, self.width = share, width

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(1)
        least = flat.topk(int(self.share * flat.shape[1])).values[:, -1:]
        kept = flat * (flat >= least).to(x)
        if self.width:
            scale = self.width * flat.detach().std(1, keepdim=True)
            kept = with_backward(kept, flat * torch.sigmoid((flat - least) / scale))
        return kept.view_as(x)


def with_winners(network: nn.Module, share: float, width: float = 0.0) -> nn.Module:
    """The networks were not trained for it, so only their first activation is replaced."""
    network = copy.deepcopy(network)
    name = next(name for name, layer in network.named_modules() if isinstance(layer, nn.ReLU))
    network.set_submodule(name, WinnersTakeAll(share, width))
    return network


def in_int8(network: nn.Module, calibration: Tensor) -> nn.Module:
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    network = copy.deepcopy(network)
    if hasattr(network, "network"):  # inside the normalisation of a hub's model
        network.network = in_int8(network.network, (calibration - network.mean) / network.std)
        return network
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        observed = quantize_fx.prepare_fx(network, get_default_qconfig_mapping(), (calibration,))
        observed(calibration)
        return quantize_fx.convert_fx(observed)


# Their stand-ins


def with_backward(forward: Tensor, backward: Tensor) -> Tensor:
    return forward.detach() + (backward - backward.detach())


def half_chroma(x: Tensor) -> Tensor:
    """JPEG keeps the colours at half the resolution."""
    luma = (x * x.new_tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    coarse = functional.avg_pool2d(x - luma, 2)
    return luma + functional.interpolate(coarse, x.shape[2:], mode="bilinear")


def defences(setting: Setting) -> dict[str, Callable[[], Defence]]:
    network, voters, share = setting.network, setting.voters, setting.winners

    def behind(step: Model, *backwards: Model) -> Defence:
        stand_ins = [
            lambda x, each=each: network(with_backward(step(x), each(x))) for each in backwards
        ]
        return Defence(lambda x: network(step(x)), stand_ins)

    def noisy(x: Tensor) -> Tensor:
        return (x + setting.noise * torch.randn_like(x)).clamp(0, 1)

    def randomised(model: Model, step: Model) -> Defence:
        return Defence(model, [lambda x: network(step(x))], is_random=True)

    def vote(x: Tensor) -> Tensor:
        scores = [each(x) for each in voters]
        return sum(functional.one_hot(z.argmax(1), z.shape[1]) for z in scores).float()

    def mean_logits(members: list[Model]) -> Model:
        return lambda x: sum(each(x) for each in members) / len(members)

    pairs = [[*voters[:left_out], *voters[left_out + 1 :]] for left_out in range(len(voters))]
    return {
        "JPEG": lambda: behind(jpeg, lambda x: x, half_chroma),
        "bit depth": lambda: behind(four_bits, lambda x: x),
        "median filter": lambda: behind(
            median_filter, median_filter, lambda x: windows(x).mean(-1)
        ),
        "resize and pad": lambda: randomised(lambda x: network(resize_and_pad(x)), resize_and_pad),
        "noise": lambda: randomised(lambda x: network(torch.no_grad()(noisy)(x)), noisy),
        "k-winners-take-all": lambda: Defence(
            with_winners(network, share), [with_winners(network, share, w) for w in (0.1, 0.4)]
        ),
        "int8": lambda: Defence(in_int8(network, setting.calibration), [network]),
        "voting": lambda: Defence(vote, [mean_logits(each) for each in (voters, *pairs)]),
    }


# The attacks


def accuracies(defence: Defence, x: Tensor, y: Tensor) -> Tensor:
    with torch.no_grad():
        draws = DRAWS if defence.is_random else 1
        return sum((defence.model(x).argmax(1) == y).float() for _ in range(draws)) / draws


def descend(
    defence: Defence, stand_in: Model, x: Tensor, y: Tensor, eps: float, rival: int, steps: int
) -> Tensor:
    """PGD with momentum and a cosine schedule: on the cross-entropy, or towards the n-th rival."""
    with torch.no_grad():
        others = stand_in(x).scatter(1, y[:, None], -math.inf)
    target = others.topk(max(rival, 1)).indices[:, -1]
    point = (x + eps * torch.empty_like(x).uniform_(-1, 1)).clamp(0, 1)
    velocity, rows = torch.zeros_like(x), torch.arange(len(x))
    for step in range(steps):
        some, gradient = point[rows].requires_grad_(), 0
        for _ in range(8 if defence.is_random else 1):
            scores = stand_in(some)
            own = scores.gather(1, y[rows, None])[:, 0]
            rest = scores.scatter(1, y[rows, None], -math.inf).logsumexp(1)
            lead = own - (scores.gather(1, target[rows, None])[:, 0] if rival else rest)
            gradient = gradient + torch.autograd.grad(lead.sum(), some)[0]
        size = gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
        velocity[rows] = 0.5 * velocity[rows] + gradient / size
        length = eps * (0.05 + 0.5 * (1 + math.cos(math.pi * step / steps)))
        moved = point[rows] - length * velocity[rows].sign()
        point[rows] = moved.clamp(x[rows] - eps, x[rows] + eps).clamp(0, 1)
        if not defence.is_random:
            rows = rows[accuracies(defence, point[rows], y[rows]) > 0]
        if not len(rows):
            break
    return point


def adaptive(defence: Defence, x: Tensor, y: Tensor, eps: float, steps: int, rivals: int) -> Tensor:
    """BPDA and EOT (Athalye, Carlini and Wagner, 2018). Each image keeps its worst case."""
    worst, left = x.clone(), accuracies(defence, x, y)
    for rival in range(rivals + 1):
        for stand_in in defence.stand_ins:
            if len(rows := left.nonzero()[:, 0]):
                found = descend(defence, stand_in, x[rows], y[rows], eps, rival, steps)
                reached = accuracies(defence, found, y[rows])
                better = reached < left[rows]
                worst[rows[better]], left[rows[better]] = found[better], reached[better]
    return worst


def autoattack(defence: Defence, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """It stops at a model without a graph, so that gets a gradient of zero."""

    def model(images: Tensor) -> Tensor:
        return defence.model(images) + 0 * images.sum((1, 2, 3))[:, None]

    version = "rand" if defence.is_random else "standard"
    attack = peer("pyautoattack").AutoAttack(model, eps=eps, version=version, seed=0, device="cpu")
    return attack.run_standard_evaluation(x, y)[0].detach()


def setting_for(table: str, images: slice, side: int) -> Setting:
    if table == "cifar10":
        voters = [load_model(name) for name in CIFAR_NETWORKS]
        x, y = load_data("cifar10_test")
        return Setting(voters[0], voters, x[images], y[images], x[-100:], noise=0.05, winners=0.1)
    network = load_model("timm:resnet18.a1_in1k").requires_grad_(False)
    x, y = load_data("imagenet_100")
    x = functional.interpolate(x, side, mode="bilinear", antialias=True).clamp(0, 1)
    voters = [network, lambda x: network(x.flip(3)), lambda x: network(x[:, :, 4:-4, 4:-4])]
    with torch.no_grad():  # at a low resolution, the network itself gets many photos wrong
        right = (network(x).argmax(1) == y).nonzero()[images, 0]
    return Setting(network, voters, x[right], y[right], x[-16:], noise=0.02, winners=0.55)


def main() -> None:
    parser = parser_for(__doc__, "cifar10", "resnet18")
    parser.add_argument("--images", type=int, help="by default 100 for cifar10, 16 for resnet18")
    parser.add_argument("--first", type=int, default=0, help="the index of the first image")
    parser.add_argument("--autoattack-images", type=int, help="by default 25 and 2")
    parser.add_argument("--side", type=int, default=96, help="of the photos for resnet18")
    parser.add_argument("--eps", type=float, help="Linf, in levels of 255; by default 4 and 0.25")
    parser.add_argument("--only", nargs="+", help="the names of some defences")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the peers' figures")
    parser.add_argument("--peers-only", action="store_true", help="only fill the cache")
    options = parser.parse_args()
    is_small = options.table == "cifar10"
    count = options.images or (100 if is_small else 16)
    few = (
        (25 if is_small else 2) if options.autoattack_images is None else options.autoattack_images
    )
    eps = (options.eps or (4 if is_small else 0.25)) / 255
    setting = setting_for(options.table, slice(options.first, options.first + count), options.side)
    x, y, effort = setting.x, setting.y, (50, 3) if is_small else (15, 1)
    has_cache = options.cache and options.cache.exists()
    cache = json.loads(options.cache.read_text()) if has_cache else {}

    def cached(name: str, defence: Defence, attack: Callable, images: int, *more: int) -> Tensor:
        key = f"{options.table} {name} {attack.__name__} {x.shape[2]} {eps} {options.first}"
        if len(cache.get(key, ())) < images:
            torch.manual_seed(0)
            found = attack(defence, x[:images], y[:images], eps, *more)
            cache[key] = accuracies(defence, found, y[:images]).tolist()
            if options.cache:
                options.cache.write_text(json.dumps(cache))
        return torch.tensor(cache[key][:images])

    rows = []
    for name, build in defences(setting).items():
        if options.only and name not in options.only:
            continue
        defence = build()
        by_hand = cached(name, defence, adaptive, count, *effort)
        standard = cached(name, defence, autoattack, few) if few else torch.zeros(0)
        torch.manual_seed(0)
        clean = accuracies(defence, x, y)
        if options.peers_only:
            print(f"{name}: {clean.mean():.1%} clean, {by_hand.mean():.1%}", flush=True)
            continue
        spec = {"imperceptibility": {"lp": {"norm": "linf", "eps": eps}}}
        result = advgen.evaluate(spec, defence.model, x, y)
        assert (result.adversarial - x).abs().max() <= eps + 1e-6
        ours = accuracies(defence, result.adversarial, y)
        shares = [f"{each.mean():.1%}" for each in (clean, by_hand, ours)]
        beside = f"{standard.sum():.3g} / {ours[:few].sum():.3g}"
        claim = "withheld" if result.withheld else "made"
        print(f"{name} is done", file=sys.stderr)
        rows.append([name, *shares, beside, f"{result.total_passes / count:,.0f}", claim])
    first = f"Left of the first {few}: AutoAttack / advgen"
    print_table(["Defence", "Clean", "Adaptive", "advgen", first, "Passes for each", "Claim"], rows)


if __name__ == "__main__":
    main()
