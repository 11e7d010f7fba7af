"""The attacks that are checked in under generated/. Run it to write them again."""

from pathlib import Path
from typing import Any

from advgen import generated
from advgen.synthesizer.generating import generate

FOLDER = Path(generated.__file__).parent

SPECS: dict[str, Any] = {
    "pgd": "pgd",
    "apgd_l2_targeted": {
        "attack": "apgd",
        "specificity": {"static-target": {"target": 3}},
        "imperceptibility": {"lp": {"norm": "l2", "eps": 0.5}},
    },
    "cw_l2": "cw-l2",
    "square_1000_queries": {
        "attack": "square",
        "model-knowledge": {"query-limited": {"queries": 1000}},
    },
    "metzen_dynamic": {
        "attack": "metzen-dynamic",
        "specificity": {"dynamic-target": {"remove": [9]}},
    },
    "race": "race",
    "pgd_accelerated": {"attack": "pgd", "blocks": {"reader": "accelerated"}},
    "fmn_l1": {"attack": "fmn", "imperceptibility": {"lp": {"norm": "l1", "eps": "min"}}},
    "cgba": "cgba",
    "di_fgsm": "di-fgsm",
    "stadv": "stadv",
    "adversarial_patch": "adversarial-patch",
    "gd_uap": "gd-uap",
}

if __name__ == "__main__":
    for name, spec in SPECS.items():
        (FOLDER / f"{name}.py").write_text(generate(spec), encoding="utf-8", newline="\n")
