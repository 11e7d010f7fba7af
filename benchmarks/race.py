"""The default evaluation beside AutoAttack.

passes  survivors and passes on the cases of each autoattack.json, which holds AutoAttack's figures
hard    MNIST images that a MIP solver can break, and most attacks cannot, over three seeds
time    survivors, passes, time and memory beside pyautoattack, on other images and bounds
sweep   the passes of a whole curve, against those of its last point
"""

import json
import os
import time
from pathlib import Path

from common import Counted, in_new_process, load_data, load_model, parser_for, peer, print_table

import advgen

TIMED_CASES = [
    ("mnist_cnn_a_adv", "mnist_test", "linf", 0.3),
    ("mnist_madry_tiny", "mnist_test", "linf", 0.28),
    ("mnist_madry_tiny", "mnist_test", "l2", 0.8),
    ("cifar10_cnn_a_mix", "cifar10_test", "linf", 3 / 255),
    ("cifar10_resnet2b", "cifar10_test", "linf", 5 / 255),
    ("cifar10_cnn_a_adv", "cifar10_test", "l2", 0.3),
    ("cifar10_resnet2b", "cifar10_test", "l1", 3),
]


def run(model, x, y, norm, eps, **options):
    spec = {"imperceptibility": {"lp": {"norm": norm, "eps": eps}}}
    return advgen.evaluate(spec, model, x, y, fast=False, **options)


def compare_passes(attack: str, folder: str, seed: int) -> None:
    rows = []
    for case in json.loads((Path(folder) / "autoattack.json").read_text()):
        model = Counted(load_model(case["model"]))
        x, y = (each[slice(*case["images"])] for each in load_data(case["data"]))
        result = run(model, x, y, case["norm"], case["eps"], attack=attack, seed=seed)
        name = f"{case['model']}, {case['norm']} {case['eps']:.3g}" + " (withheld)" * bool(
            result.withheld
        )
        left = round(result.robust_accuracy * len(x))
        rows.append([name, case["robust"], left, case["forward"] + case["backward"], model.passes])
    rows.append(["total", *(sum(row[column] for row in rows) for column in range(1, 5))])
    headers = ["case", "AutoAttack leaves", f"{attack} leaves", "its passes", "ours", "ratio"]
    print_table(headers, [[*row, f"1/{row[3] / row[4]:.1f}"] for row in rows])


def break_hard_images(attack: str, seeds: range) -> None:
    rows = []
    for name in "mnist_cnn_a_adv", "mnist_madry_tiny":
        model = Counted(load_model(name))
        hard = model.model.info["hard_attackable"]
        x, y = (each[hard["indices"]] for each in load_data(hard["data"]))
        results = [run(model, x, y, "linf", 0.3, attack=attack, seed=each) for each in seeds]
        broken = ", ".join(str(int(each.success.sum())) for each in results)
        rows.append([name, f"{broken} of {len(x)}", model.passes // len(seeds)])
    print_table(["model", f"{attack} breaks, by seed", "mean passes"], rows)


def _timed(attack: str | None, case: tuple[str, str, str, float], count: int) -> list[float]:
    """Survivors, passes and seconds of one of our attacks, or for None of AutoAttack."""
    name, data, norm, eps = case
    model, (x, y) = load_model(name), (each[-count:] for each in load_data(data))
    evaluate, reference = advgen.evaluate, peer("pyautoattack").AutoAttack  # imports are not timed
    started = time.perf_counter()
    if attack:
        spec = {"imperceptibility": {"lp": {"norm": norm, "eps": eps}}}
        result = evaluate(spec, model, x, y, attack=attack)
        left, passes = round(result.robust_accuracy * count), result.total_passes
    else:
        counted = Counted(model)
        standard = reference(counted, norm=norm.title(), eps=eps, seed=0)
        adversarial, _ = standard.run_standard_evaluation(x, y, batch_size=count)
        left, passes = int((model(adversarial).argmax(1) == y).sum()), counted.passes
    return [left, passes, time.perf_counter() - started]


def compare_time(attack: str, count: int) -> None:
    def cells(theirs: list[float], ours: list[float]) -> list[str]:
        return [
            f"{theirs[0]} / {ours[0]}",
            f"{theirs[1]:,} / {ours[1]:,} (1/{theirs[1] / ours[1]:.0f})",
            f"{theirs[2]:.1f} / {ours[2]:.2f} (1/{theirs[2] / ours[2]:.0f})",
        ]

    rows, totals = [], [[0, 0, 0], [0, 0, 0]]
    for case in TIMED_CASES:
        runs = [in_new_process(_timed, each, case, count) for each in (None, attack)]
        sides, peaks = zip(*runs, strict=True)
        totals = [[*map(sum, zip(*pair, strict=True))] for pair in zip(totals, sides, strict=True)]
        name = f"{case[0]}, {case[2]} {case[3]:.3g}"
        rows.append([name, *cells(*sides), " / ".join(map(str, peaks))])
    headers = [f"AutoAttack / {attack}", "survivors", "passes", "seconds", "peak MiB"]
    print_table(headers, [*rows, ["total", *cells(*totals), ""]])


def sweep(attack: str, count: int) -> None:
    rows = []
    for name, data, norm, eps in TIMED_CASES[0], *TIMED_CASES[3:6]:
        model, (x, y) = load_model(name), (each[-count:] for each in load_data(data))
        spec = {"imperceptibility": {"lp": {"norm": norm, "eps": eps}}}
        swept = advgen.evaluate(spec, model, x, y, attack=attack, sweep=8)
        curve, alone = swept.curves["eps"], []
        for each in curve["eps"][1:]:
            spec["imperceptibility"]["lp"]["eps"] = each
            alone.append(advgen.evaluate(spec, model, x, y, attack=attack))
        extra = count * (sum(curve["withstood"][1:]) - sum(each.robust_accuracy for each in alone))
        passes = alone[-1].total_passes, sum(each.total_passes for each in alone)
        ratios = [f"{swept.total_passes / each:.2f}" for each in passes]
        rows.append([f"{name}, {norm} {eps:.3g}", *ratios, f"{round(extra):+}"])
    headers = ["8 bounds up to", "passes / last point's", "/ 8 runs'", "survivors - 8 runs'"]
    print_table(headers, rows)


if __name__ == "__main__":
    parser = parser_for(__doc__, "passes", "hard", "time", "sweep")
    parser.add_argument("--attack", default="race")
    parser.add_argument("--images", type=int, default=100, help="the last so many of each set")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.table in ("time", "sweep"):
        {"time": compare_time, "sweep": sweep}[arguments.table](arguments.attack, arguments.images)
    elif arguments.table == "hard":
        break_hard_images(arguments.attack, range(arguments.seed, arguments.seed + 3))
    else:
        for folder in filter(None, map(os.environ.get, ("ADVGEN_DATA", "ADVGEN_ZOO"))):
            compare_passes(arguments.attack, folder, arguments.seed)
