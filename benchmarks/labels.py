"""Label-only attacks beside Foolbox's: the median size of a success after 1,000 queries."""

import argparse
import math
from typing import Any

import torch
from common import Counted, load_data, load_model, peer, print_table
from torch import Tensor, nn

import advgen

QUERIES = 1000
OURS = {"l2": ["cgba", "hopskipjump", "boundary"], "linf": ["rays", "hopskipjump"]}
# Foolbox has no limit on queries; these settings come closest to ours.
THEIRS = {
    "l2": {"HopSkipJumpAttack": {"steps": 5}, "BoundaryAttack": {"steps": 880}},
    "linf": {"HopSkipJumpAttack": {"steps": 5, "constraint": "linf"}},
}


def ours(name: str, norm: str, model: nn.Module, x: Tensor, y: Tensor, aim: Tensor | None) -> Any:
    spec = {
        "attack": name,
        "specificity": "untargeted" if aim is None else "static-target",
        "imperceptibility": {"lp": {"norm": norm, "eps": "min"}},
        "model-knowledge": {"label-only": {}, "query-limited": {"queries": QUERIES}},
    }
    result = advgen.load(spec).attack(model, x, y, **{} if aim is None else {"target": aim})
    assert result.queries.max() <= QUERIES
    return result.adversarial


def theirs(name: str, norm: str, model: nn.Module, x: Tensor, y: Tensor, aim: Tensor | None) -> Any:
    """It is handed, for free, the nearest image that meets the goal wherever noise may not."""
    foolbox = peer("foolbox")
    attack = getattr(foolbox.attacks, name)(**THEIRS[norm][name])
    wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    torch.manual_seed(0)
    if aim is None:
        return attack.run(wrapped, x, y)
    apart = torch.cdist(x.flatten(1), x.flatten(1)).masked_fill(y != aim[:, None], math.inf)
    goal = foolbox.criteria.TargetedMisclassification(aim)
    return attack.run(wrapped, x, goal, starting_points=x[apart.argmin(1)])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=100, help="those labelled rightly count")
    parser.add_argument("--norms", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--targeted", action="store_true", help="towards the next class present")
    parser.add_argument("--only", nargs="+", help="the attacks to run, as the table names them")
    args = parser.parse_args()
    model = load_model(args.model)
    x, y = load_data(f"{args.model.partition('_')[0]}_test", args.images)
    correct = model(x).argmax(1) == y
    x, y = x[correct], y[correct]
    present = y.unique()
    aim = present.roll(-1)[torch.bucketize(y, present)] if args.targeted else None
    rows = []
    for norm in args.norms:
        runs = [(ours, name) for name in OURS[norm]] + [(theirs, name) for name in THEIRS[norm]]
        for run, name in runs:
            if args.only and name not in args.only:
                continue
            counted = Counted(model)
            adversarial = run(name, norm, counted, x, y, aim)
            labels = model(adversarial).argmax(1)
            met = labels != y if aim is None else labels == aim
            sizes = (adversarial - x).flatten(1).norm(2 if norm == "l2" else math.inf, dim=1)
            median = sizes.where(met, math.inf).quantile(0.5, interpolation="higher")
            rows.append(
                [norm, name, round(counted.passes / len(x)), int(met.sum()), f"{median:.3g}"]
            )
    print_table(["norm", "attack", "queries", f"met, of {len(x)}", "median size"], rows)


if __name__ == "__main__":
    main()
