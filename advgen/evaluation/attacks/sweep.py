"""The robustness curve: the same attacks at smaller bounds, on the images that are still open."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from advgen.evaluation.attacks.attack import Attack
from advgen.evaluation.attacks.shard import Shard
from advgen.evaluation.attacks.threat_model import is_minimal
from advgen.evaluation.errors import InputError
from advgen.evaluation.verify.observer import Observer
from advgen.ontology.parameters import number
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import ATTENTION, LP, QUERY_LIMITED

Sweep = int | str | Sequence[float | str] | None
MOST_BOUNDS = 100


def bounded_option(spec: Spec) -> str | None:
    """The option whose eps a curve runs along, if there is just one."""
    options = [each for each in (LP, ATTENTION) if each in spec]
    return options[0] if len(options) == 1 else None


def bounds_of(sweep: Sweep, spec: Spec, attacks: list[Attack]) -> list[float]:
    """Those below the spec's eps, largest first. A whole number is that many even steps."""
    if sweep is None:
        return []
    option = bounded_option(spec)
    obstacles = {
        "`eps: min` gives the whole curve already": is_minimal(spec),
        "it needs one bound, either `lp` or `attention`": option is None,
        "a shared perturbation is fitted for one bound": "scope.individual" not in spec,
        "only a generated attack can be given another eps": not all(a.plan for a in attacks),
    }
    for reason in (reason for reason, applies in obstacles.items() if applies):
        raise InputError(f"there can be no sweep: {reason}")
    eps = spec.values(option or LP)["eps"]
    if hasattr(sweep, "tolist"):  # an array or a tensor
        sweep = sweep.tolist()
    if isinstance(sweep, float):
        sweep = [sweep]
    if isinstance(sweep, str):
        sweep = int(sweep) if sweep.strip().isdecimal() else sweep.replace(",", " ").split()
    if not 0 < (sweep if isinstance(sweep, int) else len(sweep)) <= MOST_BOUNDS:
        raise InputError(f"a sweep has from 1 to {MOST_BOUNDS} bounds")
    if isinstance(sweep, int):
        sweep = [eps * step / sweep for step in range(1, sweep)]
    bounds = {float(number(each)) for each in sweep}
    if not all(0 <= each <= eps for each in bounds):
        raise InputError(
            f"a sweep runs from 0 to the spec's eps, {eps:.4g}: state the largest there"
        )
    return sorted(bounds - {0, eps}, reverse=True)


def sweep_shard(
    observer: Observer,
    shard: Shard,
    bounds: list[float],
    attack: Callable[[Observer, Shard, Tensor, float], None],
) -> Tensor:
    """The share of the goal that each image withstands, at each bound.

    Most passes go to survivors. An image that survives one bound survives all smaller ones, so
    going down, each is paid for once. A change that is small enough also serves the next bound.
    """
    columns, above = [], shard
    unattacked = shard.goal.share_met(shard.unattacked)
    for eps in bounds:
        spec = observer.spec.having(bounded_option(observer.spec) or LP, eps=eps)
        level, serves = shard.afresh(), above.size <= eps
        level.attacked.put(serves, above.attacked.rows(serves))
        level.size[serves] = above.size[serves]
        among = (~serves & (above.met > unattacked)).nonzero()[:, 0]
        attack(replace(observer, spec=spec), level, among, eps)
        # Each bound has an adversary of its own, to whom a limit on queries applies.
        is_limited = QUERY_LIMITED in spec
        shard.queries = (torch.maximum if is_limited else torch.add)(shard.queries, level.queries)
        shard.passes += level.passes
        columns.append(torch.div(*level.goal.withstood(level.attacked)))
        above = level
    return torch.stack(columns, 1).float()
