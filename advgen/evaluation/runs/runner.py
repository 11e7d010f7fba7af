"""The work of a run, in shards that are each stored when done and depend on no other's luck."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from advgen.evaluation.attacks.attack import Attack, expected_passes
from advgen.evaluation.attacks.execution import apply_shared, attack_shard
from advgen.evaluation.attacks.refutation import confirm
from advgen.evaluation.attacks.sanity import SanityChecks, output_checks
from advgen.evaluation.attacks.shard import Shard, open_shard
from advgen.evaluation.attacks.sweep import sweep_shard
from advgen.evaluation.checks import Check
from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError
from advgen.evaluation.progress import Progress
from advgen.evaluation.runs.distributed import ProcessGroup
from advgen.evaluation.runs.folder import shard_name
from advgen.evaluation.runs.perturbation import Perturbation
from advgen.evaluation.runs.shard_result import ShardResult, result_of
from advgen.evaluation.runs.split import split
from advgen.evaluation.runs.summary import Summary
from advgen.evaluation.verify.observer import Observer
from advgen.evaluation.verify.state import frozen
from advgen.synthesizer.constraints import is_printed

FIT = "fit"
SEED_STRIDE = 1_000_003  # between shards


@dataclass
class Runner:
    summary: Summary
    sanity: SanityChecks  # it has the attacks as they are without tuning
    group: ProcessGroup
    progress: Progress
    stops_at_chance: bool

    def __post_init__(self) -> None:
        self.observer = self.summary.observer
        self.stored = set(self.group.from_first(self.summary.store.names()))

    def run(self, fit: Data | None, shard_size: int) -> None:
        summary, shards = self.summary, self.summary.data.samples(shard_size)
        if "scope.individual" in summary.spec:
            if fit is not None:
                summary.notes.append("Individual scope fits on no other images: `fit` went unused.")
            plans = [each.plan for each in summary.attacks_run if each.plan]
            passes = sum(expected_passes(plan, len(shards[0])) for plan in plans)
            self.progress.stage("Attacking", len(summary.data), passes / len(shards[0]))
        else:
            self._fit(fit, shards[0])
            self.progress.stage("Scoring", len(summary.data), 2)
        work = {shard_name(number): (number, index) for number, index in enumerate(shards)}
        for name, result in self._finished(list(work), lambda name: self._shard(*work[name])):
            if not torch.equal(result.tensors.get("index", work[name][1][:0]), work[name][1]):
                raise InputError(
                    f"the stored {name} holds other images: delete it to have it redone"
                )
            summary.add(name, result)
            self.progress.finished(len(work[name][1]))
            if result.about["had_follow_up"]:
                summary.follow_up = self.sanity.gradient_free
        summary.finish()

    def _finished(
        self, names: list[str], make: Callable[[str], ShardResult]
    ) -> Iterator[tuple[str, ShardResult]]:
        """The stored shards, and then the others, of which each process makes one at a time."""
        store, group = self.summary.store, self.group
        for name in filter(self.stored.__contains__, names):
            yield name, self._recalled(name)
        left = [name for name in names if name not in self.stored]
        for start in range(0, len(left), group.size):
            turn = left[start : start + group.size]
            mine = self._counted(make, turn[group.rank]) if group.rank < len(turn) else None
            for name, result in zip(turn, group.results_from_all(mine), strict=False):
                assert result
                store.put(name, result)
                yield name, result

    def _recalled(self, name: str) -> ShardResult:
        store, group = self.summary.store, self.group
        result = group.results_from_all(store.get(name) if group.is_first else None)[0]
        assert result
        if not group.is_first:
            store.put(name, result)
        return result

    def _counted(self, make: Callable[..., ShardResult], *arguments: Any) -> ShardResult:
        """The result with the victim's passes, which are booked there and not on the counter."""
        counter = self.observer.victim.counter
        before, result = counter.passes, make(*arguments)
        result.about["passes"], counter.passes = counter.passes - before, before
        return result

    def _seed(self, number: int) -> int:
        return self.summary.seed + number * SEED_STRIDE

    def _own_draws(self, number: int) -> AbstractContextManager[None]:
        """A stream that repeats none of the attack's, or scoring would see the draws it fitted."""
        return frozen(int(numpy.random.SeedSequence(self._seed(number)).generate_state(1)[0]))

    def _open(self, number: int, index: Tensor) -> Shard:
        shard = open_shard(self.observer, self.summary.data, index)
        if number == 0 and self.summary.data.y is not None:
            check = self.observer.task.above_chance(shard.truth, shard.clean)
            if check.status == "failed" and self.stops_at_chance:
                raise InputError(f"{check.detail} To go on all the same, pass --allow-chance.")
            shard.checks.append(check)
        return shard

    def _shard(self, number: int, index: Tensor) -> ShardResult:
        summary, observer, seed = self.summary, self.observer, self._seed(number)
        with self._own_draws(number):
            shard = self._open(number, index)
            if summary.perturbation:
                apply_shared(observer, shard, summary.attacks[0], summary.perturbation)
            else:
                self._attack(observer, shard, seed)
                self.sanity.review(shard, seed)
            shard.checks += output_checks(observer, shard)
            swept = {"swept": self._sweep(shard, seed)} if summary.bounds else {}
            # Random models and views are scored on draws that had no part in choosing the images.
            images = shard.x, shard.adversarial, shard.places
            draws = [observer.draw(*images) for _ in range(observer.draws)]
        sides = summary.scored[index], summary.inside[index]
        result = result_of(observer.task, shard, draws or [(shard.clean, shard.attacked)], *sides)
        result.tensors |= swept
        return result

    def _attack(
        self, observer: Observer, shard: Shard, seed: int, among: Tensor | None = None, **more: Any
    ) -> None:
        pairs = list(zip(self.summary.attacks_run, self.sanity.attacks, strict=True))
        for done, (attack, untuned) in enumerate(pairs):
            attempt = attack_shard(observer, shard, attack, seed, among, len(pairs) - done, **more)
            if attempt:
                confirm(observer, self.sanity.builder, shard, untuned, attempt, seed, **more)

    def _sweep(self, shard: Shard, seed: int) -> Tensor:
        def attack(observer: Observer, level: Shard, among: Tensor, eps: float) -> None:
            self._attack(observer, level, seed, among, eps=eps)
            if shard.had_follow_up:
                attack_shard(observer, level, self.sanity.gradient_free, seed, among, eps=eps)
            shard.checks += level.checks

        return sweep_shard(self.observer, shard, self.summary.bounds, attack)

    def _fit(self, fit: Data | None, first_shard: Tensor) -> None:
        summary, attack = self.summary, self.summary.attacks_run[0]
        if len(summary.attacks_run) > 1 or attack.plan is None:
            raise InputError("a shared scope takes one generated attack: it has one perturbation")
        chosen = split(self.observer, summary.data, fit)
        summary.scored, summary.inside = chosen.scored, chosen.inside
        summary.notes += chosen.notes
        self.progress.stage("Fitting", 1, expected_passes(attack.plan, len(chosen.fit)))
        if FIT in self.stored:
            result = self._recalled(FIT)
        else:
            mine = self._counted(self._fitted, attack, chosen.fit, first_shard)
            result = self.group.results_from_all(mine)[0] or mine
            summary.store.put(FIT, result)
        tensors = result.tensors
        summary.fit_queries, summary.fit_passes = tensors["queries"], tensors["passes"]
        summary.total_passes += result.about["passes"]
        summary.checks += [Check(**each) for each in result.about["checks"]]
        summary.perturbation = Perturbation.of(
            attack.plan, tensors["delta"], summary.data.x[0].shape
        )

    def _fitted(self, attack: Attack, fit: Data, first_shard: Tensor) -> ShardResult:
        with self._own_draws(0):  # the checks come before the long part
            checks = self.sanity.before_fitting(self._open(0, first_shard), len(fit))
        fitted = attack.run(fit.x, fit.y, None, self.summary.seed)
        delta = fitted.delta
        if is_printed(self.summary.spec):  # so that what is stored, scored and printed is the same
            delta = ((delta + 0.5) * 255).round() / 255 - 0.5
        tensors = {"delta": delta, "queries": fitted.queries, "passes": fitted.passes}
        return ShardResult(tensors, {"checks": [asdict(each) for each in checks]})
