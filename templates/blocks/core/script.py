"""What a module that was generated with `--script` does when it is run."""

import argparse
import pkgutil
from collections.abc import Callable
from typing import Any

import torch


def main(attack: Callable[..., Any]) -> None:
    parser = argparse.ArgumentParser(description="Attack the (x, y) that torch.save put in DATA.")
    for name in "--model", "--data", "--out":
        parser.add_argument(name, required=True, help="module:factory" * (name == "--model"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    model = pkgutil.resolve_name(args.model)().to(args.device)
    result = attack(model, *torch.load(args.data, map_location="cpu", weights_only=True))
    torch.save(result.adversarial, args.out)
    print(f"The goal is met on {result.success.sum()} of {len(result.success)} images.")
