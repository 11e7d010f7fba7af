"""Classify other libraries' attacks by running them, and compare with their documentation.

    python benchmarks/behaviour.py [development|unseen] [part of a name]

The classifier's thresholds were set on the development attacks only.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from common import peer, print_table

import advgen

WHITE, SCORES, LABELS, NONE = "white-box", "output-transparent", "label-only", "full-black-box"
EPS = 8 / 255

Attack = Callable[..., Any]
Case = tuple[str, Attack, str, str, bool]  # name, attack, access, norm, whether it is targeted


def torchattack(name: str, access: str, norm: str, aim: str = "", **settings: Any) -> Case:
    def attack(model: Any, x: Any, y: Any) -> Any:
        instance = getattr(peer("torchattacks"), name)(model, **settings)
        if aim == "next class":
            instance.set_mode_targeted_by_function(lambda _, labels: (labels + 1) % 10, quiet=True)
        elif aim == "least likely":
            instance.set_mode_targeted_least_likely(quiet=True)
        elif aim == "y":
            instance.set_mode_targeted_by_label(quiet=True)
        return instance(x, y)

    return f"torchattacks {name} {aim}".strip(), attack, access, norm, bool(aim)


def foolbox(
    name: str, access: str, norm: str, eps: float | None, aim: str = "", **settings: Any
) -> Case:
    def attack(model: Any, x: Any, y: Any) -> Any:
        library = peer("foolbox")
        goal = library.TargetedMisclassification(torch.zeros_like(y)) if aim else y
        victim = library.PyTorchModel(model, (0, 1), device="cpu")
        return getattr(library.attacks, name)(**settings)(victim, x, goal, epsilons=eps)

    return f"Foolbox {name} {aim}".strip(), attack, access, norm, bool(aim)


CASES = {
    "development": [
        torchattack("FGSM", WHITE, "linf"),
        torchattack("PGD", WHITE, "linf"),
        torchattack("PGD", WHITE, "linf", "next class"),
        torchattack("PGDL2", WHITE, "l2"),
        torchattack("BIM", WHITE, "linf", "least likely"),
        torchattack("CW", WHITE, "l2"),
        torchattack("Square", SCORES, "linf", n_queries=200),
        torchattack("OnePixel", SCORES, "l0", pixels=3, steps=5),
        foolbox("L2DeepFoolAttack", WHITE, "l2", None),
        foolbox("SparseL1DescentAttack", WHITE, "l1", 6.0),
        foolbox("BoundaryAttack", LABELS, "l2", None, steps=300),
        foolbox("L2RepeatedAdditiveGaussianNoiseAttack", LABELS, "l2", 2.0),
    ],
    "unseen": [
        torchattack("RFGSM", WHITE, "linf"),
        torchattack("MIFGSM", WHITE, "linf", "y"),
        torchattack("NIFGSM", WHITE, "linf"),
        torchattack("DIFGSM", WHITE, "linf"),
        torchattack("APGD", WHITE, "linf"),
        torchattack("TPGD", WHITE, "linf"),
        torchattack("DeepFool", WHITE, "l2"),
        torchattack("FAB", WHITE, "linf"),
        torchattack("EADL1", WHITE, "l1", binary_search_steps=5, max_iterations=40),
        torchattack("SparseFool", WHITE, "l0"),
        torchattack("SPSA", SCORES, "linf", nb_iter=8, nb_sample=32),
        torchattack("Pixle", SCORES, "l0", x_dimensions=1, y_dimensions=1, restarts=10),
        foolbox("LinfPGD", WHITE, "linf", EPS, "class 0"),
        foolbox("L2PGD", WHITE, "l2", 0.5),
        foolbox("L1BasicIterativeAttack", WHITE, "l1", 12.0),
        foolbox("LinfDeepFoolAttack", WHITE, "linf", None),
        foolbox("DDNAttack", WHITE, "l2", None),
        foolbox("L2CarliniWagnerAttack", WHITE, "l2", None, "class 0", steps=50),
        foolbox("L0FMNAttack", WHITE, "l0", None),
        foolbox("L1FMNAttack", WHITE, "l1", None),
        foolbox("GenAttack", SCORES, "linf", 0.1, "class 0", steps=150),
        foolbox("HopSkipJumpAttack", LABELS, "l2", None, steps=4),
        foolbox("HopSkipJumpAttack", LABELS, "linf", None, steps=4, constraint="linf"),
        foolbox("SaltAndPepperNoiseAttack", LABELS, "l0", None, steps=100),
        foolbox("LinfRepeatedAdditiveUniformNoiseAttack", LABELS, "linf", 0.15),
        foolbox("L2AdditiveGaussianNoiseAttack", NONE, "l2", 4.0),
    ],
}


def measure(case: Case) -> list[Any]:
    name, attack, access, norm, is_targeted = case
    found = advgen.classify(attack)
    goal = "static-target" if is_targeted else "untargeted"
    seen = [found.options.get("model-knowledge"), found.norms]
    seen += [found.options.get("specificity"), found.options.get("scope")]
    cells = [
        wanted if got == [wanted] else f"**{got[0] if got else 'unknown'}**, not {wanted}"
        for got, wanted in zip(seen, [access, norm, goal, "individual"], strict=True)
    ]
    return [name, *cells, f"{found.observed['queries']:.0f}"]


def main(split: str = "unseen", part: str = "") -> None:
    rows = [measure(case) for case in CASES[split] if part in case[0]]
    print_table(["attack", "access", "norm", "goal", "scope", "queries"], rows)
    right = sum(not any("**" in cell for cell in row) for row in rows)
    print(f"Right in every column: {right} of {len(rows)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
