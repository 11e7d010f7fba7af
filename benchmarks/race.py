"""The default evaluation beside AutoAttack.

passes  survivors and passes on the cases of autoattack.json, which holds AutoAttack's figures
hard    MNIST images that a MIP solver can break, and most attacks cannot
time    wall time beside pyautoattack, in one run, on images that the cases do not use
"""

import argparse
import json
import os
import time
from pathlib import Path

from common import Counted, load_data, load_model, peer, print_table

import advgen

TIMED_CASES = [
    ("mnist_cnn_a_adv", "mnist_test", "linf", 0.3),
    ("cifar10_cnn_a_mix", "cifar10_test", "linf", 2 / 255),
    ("cifar10_cnn_a_adv", "cifar10_test", "l2", 0.5),
]


def survivors(model, x, y, norm, eps, **options) -> int:
    spec = {"imperceptibility": {"lp": {"norm": norm, "eps": eps}}}
    return round(advgen.evaluate(spec, model, x, y, **options).robust_accuracy * len(x))


def compare_passes(attack: str) -> None:
    rows = []
    for case in json.loads((Path(os.environ["ADVGEN_DATA"]) / "autoattack.json").read_text()):
        model = Counted(load_model(case["model"]))
        x, y = (each[slice(*case["images"])] for each in load_data(case["data"]))
        left = survivors(model, x, y, case["norm"], case["eps"], attack=attack, fast=False)
        name = f"{case['model']}, {case['norm']} {case['eps']:.3g}"
        rows.append([name, case["robust"], left, case["forward"] + case["backward"], model.passes])
    rows.append(["total", *(sum(row[column] for row in rows) for column in range(1, 5))])
    headers = ["case", "AutoAttack leaves", f"{attack} leaves", "its passes", "ours", "ratio"]
    print_table(headers, [[*row, f"1/{row[3] / row[4]:.1f}"] for row in rows])


def break_hard_images(attack: str) -> None:
    rows = []
    for name in "mnist_cnn_a_adv", "mnist_madry_tiny":
        model = Counted(load_model(name))
        hard = model.model.info["hard_attackable"]
        x, y = (each[hard["indices"]] for each in load_data(hard["data"]))
        left = survivors(model, x, y, "linf", 0.3, attack=attack, fast=False)
        rows.append([name, f"{len(x) - left} of {len(x)}", model.passes])
    print_table(["model", f"{attack} breaks", "passes"], rows)


def compare_time(attack: str, count: int) -> None:
    rows = []
    for name, data, norm, eps in TIMED_CASES:
        model = load_model(name)
        x, y = (each[-count:] for each in load_data(data))
        started = time.perf_counter()
        ours = survivors(model, x, y, norm, eps, attack=attack)
        between = time.perf_counter()
        reference = peer("pyautoattack").AutoAttack(model, norm=norm.title(), eps=eps, seed=0)
        adversarial, _ = reference.run_standard_evaluation(x, y, batch_size=count)
        theirs = int((model(adversarial).argmax(1) == y).sum())
        seconds = time.perf_counter() - between, between - started
        rows.append([f"{name}, {norm} {eps:.3g}", theirs, ours, *seconds])
    rows.append(["total", *(sum(row[column] for row in rows) for column in range(1, 5))])
    headers = ["case", "AutoAttack leaves", f"{attack} leaves", "its seconds", "ours", "ratio"]
    shown = [
        [*row[:3], f"{row[3]:.1f}", f"{row[4]:.2f}", f"1/{row[3] / row[4]:.0f}"] for row in rows
    ]
    print_table(headers, shown)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=["passes", "hard", "time"])
    parser.add_argument("--attack", default="race")
    parser.add_argument("--images", type=int, default=100, help="for each timed case")
    arguments = parser.parse_args()
    if arguments.table == "time":
        compare_time(arguments.attack, arguments.images)
    else:
        {"passes": compare_passes, "hard": break_hard_images}[arguments.table](arguments.attack)
