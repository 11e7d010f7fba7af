"""Label-only attacks beside their peers: the median size of a success after 1,000 queries.

python benchmarks/labels.py cifar10_resnet2b [--targeted]
"""

import argparse
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from common import Counted, load_data, load_model, peer, print_table
from torch import Tensor, nn

import advgen

QUERIES = 1000
ORDERS = {"l2": 2, "linf": math.inf, "l1": 1, "l0": 0}


class Spent(Exception):
    pass


class Trial:
    """The images that a network gets right, and a goal for each."""

    def __init__(self, network: str, first: int, count: int, norm: str, targeted: bool) -> None:
        self.model, self.norm = load_model(network).requires_grad_(False), norm
        x, y = (each[first:] for each in load_data(f"{network.split('_')[0]}_test", first + count))
        correct = self.model(x).argmax(1) == y
        self.x, self.y, self.target = x[correct], y[correct], None
        if targeted:
            present = self.y.unique()
            self.target = present.roll(-1)[torch.bucketize(self.y, present)]

    def met(self, labels: Tensor, which: Any) -> Tensor:
        return labels != self.y[which] if self.target is None else labels == self.target[which]

    def sizes(self, images: Tensor, scores: Tensor, which: Any) -> Tensor:
        """Infinite where the goal is not met."""
        change = (images - self.x[which]).flatten(1)
        size = torch.linalg.vector_norm(change * (change.abs() > 1e-7), ORDERS[self.norm], 1)
        return size.where(self.met(scores.argmax(1), which), math.inf)

    def nearest_starts(self) -> Tensor:
        """For each image, the nearest other one that meets its goal. Peers get it for free."""
        apart = torch.cdist(self.x.flatten(1), self.x.flatten(1))
        suits = self.met(self.y, (slice(None), None))
        return self.x[apart.where(suits, math.inf).argmin(1)]


class Referee(nn.Module):
    """Stops a peer at the limit, and credits it with the smallest success among its queries."""

    def __init__(self, trial: Trial, which: Tensor) -> None:
        super().__init__()
        self.trial, self.which, self.left = trial, which, QUERIES * len(which)
        self.smallest = torch.full((len(which),), math.inf)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        scores, counted = self.trial.model(images), images[: self.left]
        owners = self.which.repeat(len(counted) // len(self.which))
        sizes = self.trial.sizes(counted, scores[: self.left], owners).view(-1, len(self.which))
        self.smallest, self.left = self.smallest.minimum(sizes.amin(0)), self.left - len(counted)
        if not self.left:
            raise Spent
        return scores


def ours(trial: Trial, name: str, **settings: Any) -> Tensor:
    spec = {
        "attack": name,
        "specificity": "untargeted" if trial.target is None else "static-target",
        "imperceptibility": {"lp": {"norm": trial.norm, "eps": "min"}},
        "model-knowledge": {"label-only": {}, "query-limited": {"queries": QUERIES}},
    }
    settings |= {} if trial.target is None else {"target": trial.target}
    counted = Counted(trial.model)
    result = advgen.load(spec).attack(counted, trial.x, trial.y, **settings)
    assert result.queries.sum() == counted.passes
    assert result.queries.max() <= QUERIES
    return trial.sizes(result.adversarial, trial.model(result.adversarial), slice(None))


def foolbox(trial: Trial, name: str, helped: bool, **settings: Any) -> Tensor:
    library, referee = peer("foolbox"), Referee(trial, torch.arange(len(trial.x)))
    aim = trial.target
    goal = trial.y if aim is None else library.criteria.TargetedMisclassification(aim)
    with suppress(Spent):
        getattr(library.attacks, name)(**settings).run(
            library.PyTorchModel(referee, (0, 1), device="cpu"),
            trial.x,
            goal,
            starting_points=trial.nearest_starts() if helped else None,
        )
    return referee.smallest


def art(trial: Trial, name: str, helped: bool, **settings: Any) -> Tensor:
    found, starts = [], trial.nearest_starts()
    goal = trial.y if trial.target is None else trial.target
    for which in torch.arange(len(trial.x)).split(1):
        referee = Referee(trial, which)
        victim = peer("art.estimators.classification").BlackBoxClassifier(
            lambda images, referee=referee: referee(torch.tensor(images).float()).numpy(),
            trial.x.shape[1:],
            10,
            clip_values=(0, 1),
        )
        attack = getattr(peer("art.attacks.evasion"), name)(
            victim, targeted=trial.target is not None, verbose=False, **settings
        )
        start = starts[which].numpy() if helped else None
        with suppress(Spent):
            attack.generate(trial.x[which].numpy(), goal[which].numpy(), x_adv_init=start)
        found.append(referee.smallest)
    return torch.cat(found)


def contestants(norm: str, targeted: bool) -> dict[str, Callable[[Trial], Tensor]]:
    presets = {"l2": ["cgba", "hopskipjump", "boundary"], "linf": ["rays", "hopskipjump"]}
    presets |= {"l1": ["reweighted-walk", "corner-walk", "hopskipjump"], "l0": ["sparse-walk"]}
    runs = {name: partial(ours, name=name) for name in presets[norm]}
    if norm == "l1":  # no peer has such an attack
        return runs
    peers: list[tuple[str, Any, str, dict[str, Any]]] = [
        ("Foolbox", foolbox, "PointwiseAttack", {})
    ]
    if norm != "l0":
        peers = [
            ("Foolbox", foolbox, "HopSkipJumpAttack", {"constraint": norm}),
            ("ART", art, "HopSkipJump", {"norm": ORDERS[norm]}),
        ]
    if norm == "l2":
        peers += [("Foolbox", foolbox, "BoundaryAttack", {}), ("ART", art, "BoundaryAttack", {})]
    for library, run, name, settings in peers:
        # Noise seldom has a chosen label, so there a peer cannot do without help.
        for helped in [True] if targeted else [False, True]:
            label = f"{library} {name}" + ", given a start" * helped
            runs[label] = partial(run, name=name, helped=helped, **settings)
    return runs


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=100, help="those labelled rightly count")
    parser.add_argument("--first", type=int, default=0, help="the test image to start at")
    parser.add_argument("--norms", nargs="+", choices=ORDERS, default=list(ORDERS))
    parser.add_argument("--targeted", action="store_true", help="towards the next class present")
    parser.add_argument("--only", nargs="+", default=[""], help="how the attacks' names begin")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    for norm in args.norms:
        trial = Trial(args.model, args.first, args.images, norm, args.targeted)
        for name, run in contestants(norm, args.targeted).items():
            if name.startswith(tuple(args.only)):
                torch.manual_seed(0)
                np.random.seed(0)
                sizes = run(trial)
                median = sizes.quantile(0.5, interpolation="higher")
                rows.append([norm.capitalize(), name, int(sizes.isfinite().sum()), f"{median:.3g}"])
    print_table(["Norm", "Attack", f"Met, of {len(trial.x)}", "Median size"], rows)


if __name__ == "__main__":
    main()
