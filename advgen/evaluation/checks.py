"""The known signs of a failed evaluation, and what came of looking for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "remedied", "failed"]
SEVERITY = "passed", "remedied", "failed"
MASKING, CONVERGED = "black-box against white-box", "convergence"  # made in several places


@dataclass(frozen=True)
class Check:
    """A check that failed withholds the claim that the model is as robust as the figure says."""

    name: str
    status: Status
    detail: str


def worst_of(checks: Iterable[Check]) -> list[Check]:
    """One of each name: the first of the gravest."""
    found: dict[str, Check] = {}
    for check in checks:
        pair = found.get(check.name, check), check
        found[check.name] = max(pair, key=lambda each: SEVERITY.index(each.status))
    return list(found.values())
