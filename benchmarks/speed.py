"""Seconds for the same number of gradient steps, with early exit off, beside the peers.

Our times include choosing and building the tuned copy; `evaluate` also probes and verifies.
"""

import argparse
import time
from functools import partial
from typing import Any

import torch
from common import load_data, load_model, peer, print_table
from gradient import QUIET, Attack, adv_lib, art, foolbox, torchattacks
from torch import Tensor, nn

import advgen
from advgen.templates.blocks.outputs import prediction_in

RESNET, VIT = "timm:resnet18.a1_in1k", "hf:google/vit-base-patch16-224"
CASES = {  # model, data, images, steps
    "resnet18": (RESNET, "imagenet_100", 16, 20),
    "resnet18, one image": (RESNET, "imagenet_100", 1, 40),
    "vit": (VIT, "imagenet_100", 4, 10),
    "espnet": ("camvid_espnet", "camvid_test20", 4, 40),
}
EPS = 1 / 255


class Logits(nn.Module):
    """Peers need a bare tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return prediction_in(self.model(images))


def spec_for(name: str, steps: int, y: Tensor, eps: float) -> dict[str, Any]:
    return {
        "task": "segmentation" if y.ndim > 1 else "classification",
        "imperceptibility": {"lp": {"norm": "linf", "eps": eps}},
        "attack": name,
        "parameters": {"steps": steps, "early_exit": False},
    }


def module(name: str, steps: int, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    spec = spec_for(name, steps, y, eps) | {"blocks": {"reader": "accelerated"}}
    return advgen.load(spec).attack(model, x, y).adversarial


def evaluate(name: str, steps: int, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    return advgen.evaluate(spec_for(name, steps, y, eps), model, x, y).adversarial


def peers(name: str, steps: int, is_dense: bool) -> dict[str, Attack]:
    if name == "apgd":
        return {
            "torchattacks": torchattacks("APGD", steps=steps),
            "adv-lib": adv_lib("apgd", "eps", norm=float("inf"), n_iter=steps, best_loss=True),
        }
    general = {"torchattacks": torchattacks("PGD", 0.25, steps=steps)}
    if is_dense:  # the others take no label maps
        return general
    return general | {
        "Foolbox": foolbox("LinfPGD", steps=steps, rel_stepsize=0.25),
        "ART": art("ProjectedGradientDescent", 0.25, max_iter=steps, num_random_init=1, **QUIET),
        "adv-lib": adv_lib("pgd_linf", "ε", steps=steps, relative_step_size=0.25),
    }


def measure(case: str) -> list[list[Any]]:
    name, data, count, steps = CASES[case]
    model, x = Logits(load_model(name)).eval(), load_data(data, count)[0]
    scores, rows = model(x).detach(), []
    y, model.classes = scores.argmax(1), scores.shape[1]
    for attack in ["pgd"] if y.ndim > 1 else ["pgd", "apgd"]:
        ours = {each.__name__: partial(each, attack, steps) for each in (module, evaluate)}
        seconds, left = {}, {}
        for who, run in (ours | peers(attack, steps, y.ndim > 1)).items():
            started = time.perf_counter()
            adversarial = run(model, x, y, EPS).detach()
            seconds[who] = time.perf_counter() - started
            with torch.no_grad():
                left[who] = (model(adversarial).argmax(1) == y).double()
        best = min(seconds.keys() - ours, key=seconds.__getitem__)
        ratios = [f"{seconds[best] / seconds[who]:.2f}x" for who in ours]
        kept = " / ".join(f"{left[who].mean():.0%}" for who in (best, *ours))
        rows.append([case, attack, f"{best}, {seconds[best]:.1f} s", *ratios, kept])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for library in "torchattacks", "foolbox", "art.attacks.evasion", "adv_lib.attacks":
        peer(library)  # imports are not timed
    advgen.evaluate("fgsm", nn.Flatten(), torch.rand(2, 1, 2, 2))
    parser.add_argument("cases", nargs="*", help=f"some of {list(CASES)}")

    headers = ["model", "attack", "fastest peer", "module", "evaluate", "still right"]
    print_table(
        headers, [row for case in parser.parse_args().cases or CASES for row in measure(case)]
    )
