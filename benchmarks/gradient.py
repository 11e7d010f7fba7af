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


def in_art(model: nn.Module, x: Tensor) -> Any:
    wrapper = peer("art.estimators.classification").PyTorchClassifier
    classes = getattr(model, "classes", 10)
    return wrapper(model, nn.CrossEntropyLoss(), tuple(x.shape[1:]), classes, clip_values=(0, 1))


def art(name: str, step: float, **settings: Any) -> Attack:
    def attack(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Any:
        built = getattr(peer("art.attacks.evasion"), name)(
            in_art(model, x), eps=eps, eps_step=step * eps, batch_size=len(x), **settings
        )
        return torch.from_numpy(built.generate(x.numpy(), y.numpy()))

    return attack


def adv_lib(name: str, bound: str, **settings: Any) -> Attack:
    def attack(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Any:
        return getattr(peer("adv_lib.attacks"), name)(model, x, y, **{bound: eps}, **settings)

    return attack


QUIET = {"verbose": False}
PEERS = {
    "fgsm": {
        "torchattacks": torchattacks("FGSM"),
        "Foolbox": foolbox("FGSM"),
        "ART": art("FastGradientMethod", 1),
    },
    "bim": {
        "torchattacks": torchattacks("BIM", 0.25, steps=10),
        "Foolbox": foolbox("LinfBasicIterativeAttack", steps=10),
        "ART": art("BasicIterativeMethod", 0.25, max_iter=10, **QUIET),
    },
    "pgd": {
        "torchattacks": torchattacks("PGD", 0.25, steps=40),
        "Foolbox": foolbox("LinfPGD", steps=40, rel_stepsize=0.25),
        "ART": art("ProjectedGradientDescent", 0.25, max_iter=40, num_random_init=1, **QUIET),
        "adv-lib": adv_lib("pgd_linf", "ε", steps=40, relative_step_size=0.25),
    },
    "mi-fgsm": {
        "torchattacks": torchattacks("MIFGSM", 0.25, steps=10),
        "Foolbox": foolbox("MIFGSM", steps=10),
        "ART": art("MomentumIterativeMethod", 0.25, max_iter=10, **QUIET),
    },
    "apgd": {
        "torchattacks": torchattacks("APGD", steps=100),
        "ART": art("AutoProjectedGradientDescent", 2, max_iter=100, nb_random_init=1, **QUIET),
        "adv-lib": adv_lib("apgd", "eps", norm=math.inf, n_iter=100, loss_function="ce"),
    },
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
