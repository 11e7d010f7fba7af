"""Attacks on a street-scene segmenter.

swaps       Metzen's attack with one measure swapped at a time, beside random noise
untargeted  the default beside the published attacks on segmenters, at small bounds
memory      the peak as the fitting set grows, and for one large frame
"""

import time
from typing import Any

import torch
from common import load_data, load_model, parser_for, peak_megabytes, print_table
from torch import Tensor

import advgen
from advgen.evaluation.data import Data
from advgen.evaluation.loading.columns import OnDemand

TASK = {"task": {"segmentation": {"void": 11}}}
EPS = 10 / 255
METZEN = TASK | {
    "specificity": {"dynamic-target": {"remove": [9]}},
    "scope": "universal",
    "imperceptibility": {"lp": {"norm": "linf", "eps": EPS}},
}
GROWN = {"confusing-target": {"classes": [8], "grow": 6}}
SWAPS: dict[str, dict[str, Any]] = {
    "dynamic": {},
    "static": {"specificity": {"static-target": {"image": 10}}},
    "confusing": {"specificity": GROWN},
    "untargeted": {"specificity": "untargeted"},
    "individual": {"scope": "individual"},
    "day": {"scope": {"contextual": {"tag": "day"}}},
    "dusk": {"scope": {"contextual": {"tag": "dusk"}}},
    "output": {"imperceptibility": METZEN["imperceptibility"] | {"output": {}}},
    "data-free": {"specificity": "untargeted", "data-basis": "no-data", "attack": "gd-uap"},
    "individual-confusing": {"specificity": GROWN, "scope": "individual"},
}
SHOWN = "target_agreement", "hidden", "edited", "kept", "robust_miou", "boundary_ratio"


def light(x: Tensor) -> list[str]:
    return ["dusk" if image.mean() < 0.3 else "day" for image in x]


def random_corner(model: Any, x: Tensor, y: Tensor) -> Tensor:
    return (x + EPS * torch.randn_like(x[:1]).sign()).clamp(0, 1)


def shown(figures: dict[str, Any]) -> str:
    return ", ".join(f"{name} {figures[name]:.3f}" for name in SHOWN if name in figures)


def swaps(names: list[str]) -> None:
    model, (x, y), fit = (
        load_model("camvid_espnet"),
        load_data("camvid_test20"),
        load_data("camvid_train62"),
    )
    rows = []
    for name in names or SWAPS:
        started = time.perf_counter()
        tagged = *fit, light(fit[0])
        result = advgen.evaluate(METZEN | SWAPS[name], model, x, y, fit=tagged, tags=light(x))
        seconds, inside = time.perf_counter() - started, result.inside
        goal = {"specificity": result.spec.to_dict()["specificity"], "scope": "individual"}
        noise = advgen.evaluate(METZEN | goal, model, x[inside], y[inside], attack=random_corner)
        outside = f"; outside: {shown(other)}" if (other := result.outside_context) else ""
        found = shown(result.metrics) + outside
        rows.append([name, result.attacks[0], found, shown(noise.metrics), f"{seconds:.0f}"])
    print_table(["swap", "attack", "result", "random noise", "seconds"], rows)


def untargeted(frames: int, attacks: list[str]) -> None:
    x, y = (each[:: 20 // frames] for each in load_data("camvid_test20"))
    rows = []
    for attack in attacks or ["pixel-count", "segpgd", "cospgd", "sea"]:
        row = [attack]
        for levels in 0.5, 1:
            model = load_model("camvid_espnet")
            spec = TASK | {"imperceptibility": {"lp": {"norm": "linf", "eps": levels / 255}}}
            result = advgen.evaluate(spec, model, x, y, attack=attack)
            figures = result.metrics
            row += [f"{figures['robust_miou']:.2%}", f"{figures['robust_accuracy']:.2%}"]
        rows.append([*row, result.total_passes // len(x)])
    headers = [f"{what} at {eps}/255" for eps in (0.5, 1) for what in ("mIoU", "accuracy")]
    print_table(["attack", *headers, "passes for a frame"], rows)


def _fit_on(count: int) -> None:
    x, y = load_data("camvid_train62")
    fit = Data(OnDemand(count, lambda number: x[number % 62].roll(number // 62 + 1, 2)))
    spec = METZEN | {"parameters": {"steps": 100}}
    advgen.evaluate(spec, load_model("camvid_espnet"), x[:4], y[:4], fit=fit)


def _attack_large() -> None:
    frame = torch.nn.functional.interpolate(load_data("camvid_test20", 1)[0], (1024, 2048))
    spec = TASK | {"imperceptibility": {"lp": {"norm": "linf", "eps": 2 / 255}}, "passes": 24}
    print(advgen.evaluate(spec, load_model("camvid_espnet"), frame))


def memory() -> None:
    rows = [[f"fit on {count} frames", peak_megabytes(_fit_on, count)] for count in (62, 620)]
    print_table(
        ["run", "peak MiB"], [*rows, ["one 1024x2048 frame", peak_megabytes(_attack_large)]]
    )


if __name__ == "__main__":
    parser = parser_for(__doc__, "swaps", "untargeted", "memory")
    parser.add_argument("rows", nargs="*", help="only these swaps or attacks")
    parser.add_argument("--frames", type=int, default=4, help="for the untargeted table")
    arguments = parser.parse_args()
    if arguments.table == "swaps":
        swaps(arguments.rows)
    elif arguments.table == "untargeted":
        untargeted(arguments.frames, arguments.rows)
    else:
        memory()
