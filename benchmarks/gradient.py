"""The basic gradient attacks beside the peers', with the same number of gradients."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import Counted, load_data, load_model, peer, print_table
from torch import Tensor, nn

import advgen

Attack = Callable[[nn.Module, Tensor, Tensor, float], Tensor]


def ours(name: str, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Any:
    return advgen.load(name).attack(model, x, y, eps=eps).adversarial


def torchattacks(name: str, step: float = 0, **settings: Any) -> Attack:
    def attack(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Any:
        alpha = {"alpha": step * eps} if step else {}
        return getattr(peer("torchattacks"), name)(model, eps=eps, **alpha, **settings)(x, y)

    return attack


def foolbox(name: str, **settings: Any) -> Attack:
    def attack(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Any:
        wrapped = peer("foolbox").PyTorchModel(model, (0, 1), device="cpu")
        return getattr(peer("foolbox").attacks, name)(**settings).run(wrapped, x, y, epsilon=eps)

    return attack


PEERS = {
    "fgsm": {"torchattacks": torchattacks("FGSM"), "Foolbox": foolbox("FGSM")},
    "bim": {
        "torchattacks": torchattacks("BIM", 0.25, steps=10),
        "Foolbox": foolbox("LinfBasicIterativeAttack", steps=10),
    },
    "pgd": {
        "torchattacks": torchattacks("PGD", 0.25, steps=40),
        "Foolbox": foolbox("LinfPGD", steps=40, rel_stepsize=0.25),
    },
    "mi-fgsm": {
        "torchattacks": torchattacks("MIFGSM", 0.25, steps=10),
        "Foolbox": foolbox("MIFGSM", steps=10),
    },
    "apgd": {"torchattacks": torchattacks("APGD", steps=100)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--levels", type=float, default=4, help="the Linf bound, times 255")
    args = parser.parse_args()
    model, eps = load_model(args.model), args.levels / 255
    x, y = load_data(f"{args.model.partition('_')[0]}_test", args.images)
    rows = []
    for preset, peers in PEERS.items():
        for library, attack in ({"advgen": partial(ours, preset)} | peers).items():
            torch.manual_seed(0)
            counted = Counted(model)
            adversarial = attack(counted, x, y, eps).detach()
            assert torch.dist(adversarial, x, math.inf) <= eps + 1e-6
            left = int((model(adversarial).argmax(1) == y).sum())
            rows.append([preset, library, f"{counted.passes / len(x):.1f}", left])
    print_table(["attack", "library", "passes", f"still correct, of {len(x)}"], rows)


if __name__ == "__main__":
    main()
