"""Models by name: `package.module:factory` or `timm:NAME`."""

import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advgen.evaluation.errors import InputError


class Normalised(nn.Module):
    """A network that takes images in [0, 1], so that eps is in pixel units."""

    mean: Tensor
    std: Tensor
    input_shape: Sequence[int] | None = None
    class_names: Sequence[str] | None = None

    def __init__(self, network: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Any:
        return self.network((images - self.mean) / self.std)


def load_model(name: str, device: str) -> Any:
    model = _timm(name.removeprefix("timm:")) if name.startswith("timm:") else _factory(name)
    return model.to(device) if isinstance(model, nn.Module) else model


def _factory(name: str) -> Any:
    if ":" not in name:
        raise InputError(f"a model is package.module:factory or timm:NAME, not {name!r}")
    sys.path.insert(0, "")  # as `python -m` would
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load {name}: {error}") from error
    return found if isinstance(found, nn.Module) else found()


def _timm(name: str) -> nn.Module:
    try:
        import timm
    except ImportError as error:
        raise InputError("timm models need the timm extra: pip install timm") from error
    try:
        network = timm.create_model(name, pretrained=True)
    except (RuntimeError, OSError) as error:
        raise InputError(f"timm cannot load {name}: {error}") from error
    config = timm.data.resolve_model_data_config(network)
    model = Normalised(network, config["mean"], config["std"])
    model.input_shape = config["input_size"]
    if subset := timm.data.infer_imagenet_subset(network):
        info = timm.data.ImageNetInfo(subset)
        model.class_names = [
            f"{info.index_to_description(each)}, {info.index_to_label_name(each)}"
            for each in range(info.num_classes())
        ]
    return model.eval()
