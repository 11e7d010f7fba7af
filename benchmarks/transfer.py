"""Transfer attacks beside torchattacks', at equal passes through the surrogate."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from common import Counted, load_data, load_model, peer, print_table
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

import advgen

EPS = 8 / 255
SUITES = {
    "imagenet": ("imagenet_100", "timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k"),
    "cifar10": ("cifar10_test", "cifar10_cnn_a_mix", "cifar10_resnet2b"),
}
Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]


def network(name: str) -> nn.Module:
    """With BatchNorm folded into the convolutions, which only makes it faster."""
    model: Any = load_model(name).eval().requires_grad_(False)
    if name.startswith("timm:"):
        model.network = fuse(model.network).to(memory_format=torch.channels_last)
    return model


def ours(spec: dict[str, Any], targeted: bool, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    threat = {
        "model-knowledge": "full-black-box",
        "specificity": "static-target" if targeted else "untargeted",
        "imperceptibility": {"lp": {"norm": "linf", "eps": EPS}},
    }
    goal = {"target": y} if targeted else {"y": y}
    return advgen.load(threat | spec).attack(model, x, batch_size=5, **goal).adversarial


def theirs(
    name: str, settings: dict[str, Any], targeted: bool, model: nn.Module, x: Tensor, y: Tensor
) -> Tensor:
    attack = getattr(peer("torchattacks"), name)(model, eps=EPS, **settings)
    if targeted:
        attack.set_mode_targeted_by_label(quiet=True)
    torch.manual_seed(0)
    return torch.cat([attack(*batch) for batch in zip(x.split(5), y.split(5), strict=True)])


def contenders(passes: int, targeted: bool) -> Iterator[tuple[str, Attack]]:
    """Pairs take the same gradients in steps of the same size. Ours then score the result once."""
    yield "default", partial(ours, {"passes": passes}, targeted)
    pairs = [
        ("mi-fgsm", "MIFGSM", 1, {}, {}),
        ("di-fgsm", "DIFGSM", 1, {}, {}),
        ("ti-fgsm", "TIFGSM", 1, {}, {}),
        ("si-ni-fgsm", "SINIFGSM", 5, {"copies": 5}, {"m": 5}),
        ("vmi-fgsm", "VMIFGSM", 5, {"draws": 4}, {"N": 4}),
    ]
    for preset, name, gradients, our_settings, their_settings in pairs:
        steps = passes // (2 * gradients)
        step = max(0.25, 1 / steps)
        parameters = {"steps": steps, "step": step} | our_settings
        yield preset, partial(ours, {"attack": preset, "parameters": parameters}, targeted)
        settings = {"steps": steps, "alpha": step * EPS, "decay": 1.0} | their_settings
        yield name, partial(theirs, name, settings, targeted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--passes", type=int, default=20)
    parser.add_argument("--targeted", action="store_true", help="towards the next class")
    parser.add_argument("--only", nargs="+", help="the attacks to run, as the table names them")
    args = parser.parse_args()
    data, *names = SUITES[args.suite]
    x, y = load_data(data, args.images)
    surrogate, victim = map(network, names)
    goal = (y + 1) % victim(x[:1]).shape[1] if args.targeted else y

    def successes(images: Tensor) -> int:
        labels = torch.cat([victim(batch).argmax(1) for batch in images.detach().split(5)])
        return int(((labels == goal) == args.targeted).sum())

    def rows() -> Iterator[list[Any]]:
        yield ["none", 0, successes(x)]
        for name, attack in contenders(args.passes, args.targeted):
            if not args.only or name in args.only:
                counted = Counted(surrogate)
                adversarial = attack(counted, x, goal)
                assert (adversarial - x).abs().max() <= EPS + 1e-6
                yield [name, f"{counted.passes / len(x):g}", successes(adversarial)]

    print_table(["attack", "passes", f"goal met on the victim, of {len(x)}"], list(rows()))


if __name__ == "__main__":
    main()
