"""The work of a run, in parts that are each stored when done and depend on no other's luck."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

import numpy
from torch import Tensor

from advgen.evaluation.adversaries import Adversary, expected_passes
from advgen.evaluation.auditing import Auditor, finite_outputs
from advgen.evaluation.chance import above_chance
from advgen.evaluation.checks import Check
from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError
from advgen.evaluation.observer import Observer
from advgen.evaluation.parts import Part, part_of
from advgen.evaluation.perturbation import Perturbation
from advgen.evaluation.progress import Progress
from advgen.evaluation.result import Evaluation
from advgen.evaluation.scoring import Shard, apply_shared, attack_shard, open_shard
from advgen.evaluation.splitting import split
from advgen.evaluation.sweeping import sweep_shard
from advgen.evaluation.team import Team
from advgen.synthesizer.constraints import is_printed
from advgen.templates.blocks.model import borrowed

FIT = "fit"


@dataclass
class Runner:
    result: Evaluation
    auditor: Auditor  # it has the adversaries as they are without tuning
    team: Team
    progress: Progress
    stops_at_chance: bool

    def __post_init__(self) -> None:
        self.observer, self.traits = self.auditor.observer, self.auditor.recruiter.traits
        self.stored = set(self.team.from_first(self.result.store.names()))

    def run(self, fit: Data | None, shard_size: int) -> None:
        result, plans = self.result, [each.plan for each in self.result.adversaries if each.plan]
        shards = result.data.samples(shard_size)
        if "scope.individual" in result.spec:
            if fit is not None:
                result.notes.append("Individual scope fits on no other images: `fit` went unused.")
            passes = sum(expected_passes(plan, len(shards[0])) for plan in plans)
            self.progress.stage("Attacking", len(result.data), passes / len(shards[0]))
        else:
            self._fit(fit, shards[0])
            self.progress.stage("Scoring", len(result.data), 2)
        work = {f"shard-{n:06}": (n, index) for n, index in enumerate(shards)}
        for name, part in self._finished(list(work), lambda name: self._shard(*work[name])):
            result.add(name, part)
            self.progress.finished(len(work[name][1]))
        result.finish()

    def _finished(
        self, names: list[str], make: Callable[[str], Part]
    ) -> Iterator[tuple[str, Part]]:
        """The stored parts, and then the others, of which each process makes one at a time."""
        store, team = self.result.store, self.team
        for name in filter(self.stored.__contains__, names):
            yield name, self._recalled(name)
        left = [name for name in names if name not in self.stored]
        for start in range(0, len(left), team.size):
            turn = left[start : start + team.size]
            mine = self._metered(make, turn[team.rank]) if team.rank < len(turn) else None
            for name, part in zip(turn, team.parts_from_all(mine), strict=False):
                assert part
                store.put(name, part)
                yield name, part

    def _recalled(self, name: str) -> Part:
        store = self.result.store
        part = self.team.parts_from_all(store.get(name) if self.team.is_first else None)[0]
        assert part
        if not self.team.is_first:
            store.put(name, part)
        return part

    def _metered(self, make: Callable[..., Part], *arguments: Any) -> Part:
        """The part with the victim's passes, which are then booked there and not on the meter."""
        meter = self.observer.victim.meter
        before, part = meter.passes, make(*arguments)
        part.about["passes"], meter.passes = meter.passes - before, before
        return part

    def _seed(self, number: int) -> int:
        return self.result.seed + number * 1_000_003

    def _own_draws(self, number: int) -> AbstractContextManager[None]:
        """A stream that repeats none of the attack's, or scoring would see the draws it fitted."""
        return borrowed(int(numpy.random.SeedSequence(self._seed(number)).generate_state(1)[0]))

    def _open(self, number: int, index: Tensor) -> Shard:
        shard = open_shard(self.observer, self.traits, self.result.data, index)
        if number == 0 and self.result.data.y is not None:
            check = above_chance(self.result.spec, shard, self.traits.classes)
            if check.status == "failed" and self.stops_at_chance:
                raise InputError(f"{check.detail} To go on all the same, pass --allow-chance.")
            shard.checks.append(check)
        return shard

    def _shard(self, number: int, index: Tensor) -> Part:
        result, observer, seed = self.result, self.observer, self._seed(number)
        swept = {}
        with self._own_draws(number):
            shard = self._open(number, index)
            if result.perturbation:
                apply_shared(observer, shard, result.adversaries[0].name, result.perturbation)
                shard.checks.append(finite_outputs(shard))
            else:
                self._attack(observer, shard, seed)
                self.auditor.review(shard, seed)
            if result.bounds:

                def attack(observer: Observer, level: Shard, among: Tensor, eps: float) -> None:
                    self._attack(observer, level, seed, among, eps=eps)
                    self.auditor.follow_up(observer, shard, level, seed, among, eps=eps)

                swept["swept"] = sweep_shard(observer, shard, result.bounds, attack)
            # Random models and views are scored on draws that had no part in choosing the images.
            images = shard.x, shard.adversarial, shard.places
            draws = [observer.draw(*images) for _ in range(observer.draws)]
        sides = result.scored[index], result.inside[index]
        part = part_of(result.spec, shard, draws or [(shard.clean, shard.attacked)], *sides)
        part.tensors |= swept
        return part

    def _attack(
        self, observer: Observer, shard: Shard, seed: int, among: Tensor | None = None, **more: Any
    ) -> None:
        for adversary, plain in zip(self.result.adversaries, self.auditor.adversaries, strict=True):
            refuted = attack_shard(observer, shard, adversary, seed, among, **more)
            if adversary is not plain and len(refuted) and not adversary.provides("limited"):
                attack_shard(observer, shard, plain, seed, refuted, **more)
                detail = "The tuned copy fell where the model did not; those images were redone."
                shard.checks.append(Check("tuned copy", "remedied", detail))

    def _fit(self, fit: Data | None, first_shard: Tensor) -> None:
        result, adversary = self.result, self.result.adversaries[0]
        if len(result.adversaries) > 1 or adversary.plan is None:
            raise InputError("a shared scope takes one generated attack: it has one perturbation")
        chosen = split(result.spec, self.observer.victim, result.data, fit)
        result.scored, result.inside = chosen.scored, chosen.inside
        result.notes += chosen.notes
        self.progress.stage("Fitting", 1, expected_passes(adversary.plan, len(chosen.fit)))
        if FIT in self.stored:
            part = self._recalled(FIT)
        else:
            mine = self._metered(self._fitted, adversary, chosen.fit, first_shard)
            part = self.team.parts_from_all(mine)[0] or mine
            result.store.put(FIT, part)
        result.fit_queries, result.fit_passes = part.tensors["queries"], part.tensors["passes"]
        result.total_passes += part.about["passes"]
        result.checks += [Check(**each) for each in part.about["checks"]]
        delta, shape = part.tensors["delta"], result.data.x[0].shape
        result.perturbation = Perturbation.of(adversary.plan, delta, shape)

    def _fitted(self, adversary: Adversary, fit: Data, first_shard: Tensor) -> Part:
        with self._own_draws(0):
            if self.stops_at_chance:  # before the long part
                self._open(0, first_shard)
            checks = self.auditor.before_fitting(self.auditor.recruiter.sample)
        fitted = adversary.run(fit.x, fit.y, None, self.result.seed)
        delta = fitted.delta
        if is_printed(self.result.spec):  # so that what is stored, scored and printed is the same
            delta = ((delta + 0.5) * 255).round() / 255 - 0.5
        tensors = {"delta": delta, "queries": fitted.queries, "passes": fitted.passes}
        return Part(tensors, {"checks": [asdict(each) for each in checks]})
