"""After an attack: looking for the signs that it failed, and applying their remedies.

The probes are short attacks on a few survivors. They count as passes, but not towards the figures.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.adversaries import Adversary
from advgen.evaluation.checks import Check
from advgen.evaluation.goals import SUCCESS_SHARE
from advgen.evaluation.observer import Observer
from advgen.evaluation.recruiting import Recruiter, backpropagates, unpinned
from advgen.evaluation.scoring import Shard, attack_shard, is_minimal
from advgen.evaluation.subject import NO_LABEL
from advgen.synthesizer.filling import DEFAULT_EPS, LP
from advgen.synthesizer.plan import NoPlan, read_spec

MASKING, UNBOUNDED, CONVERGED = "black-box against white-box", "without a bound", "convergence"
CANDIDATES = 16  # survivors, of which the nearest to a boundary are probed


@dataclass
class Auditor:
    observer: Observer
    recruiter: Recruiter
    adversaries: list[Adversary]
    is_chosen: bool  # by the user, whose attack is then reported as it is

    def __post_init__(self) -> None:
        self.spec, self.victim = self.observer.spec, self.observer.victim
        self.is_dense = "task.segmentation" in self.spec
        self.is_race = any(each.lanes for each in self.adversaries)
        plans = [each.plan for each in self.adversaries if each.plan and each.model is self.victim]
        self.uses_gradients = any(map(backpropagates, plans))
        # Under a limit a probe would overspend, and under black-box access it would see too much.
        self.may_probe = (
            "model-knowledge.white-box" in self.spec
            and "model-knowledge.query-limited" not in self.spec
            and not self.spec.passes
            and self.recruiter.traits.classes is not None
        )

    def before_fitting(self, images: Tensor) -> list[Check]:
        if not (self.may_probe and self.uses_gradients) or self.recruiter.traits.is_random:
            return []
        if self._gradients_mislead(images[: 1 if self.is_dense else None]):
            detail = "Random search does better than the gradients that the fit relies on."
            return [Check(MASKING, "failed", detail)]
        return [Check(MASKING, "passed", "Gradients do better than random search.")]

    def review(self, shard: Shard, seed: int) -> None:
        """Adds its checks to the shard."""
        survivors = shard.survivors()
        if is_minimal(self.spec) and not len(survivors):
            survivors = (shard.size > 0).nonzero()[:, 0]
        if self.may_probe and len(survivors):
            sample = self._nearest(shard, survivors)
            self._check_gradients(shard, shard.x[sample], seed)
            if not is_minimal(self.spec) and not self.observer.draws:
                self._check_convergence(shard, sample, seed)
        shard.checks.append(finite_outputs(shard))

    def follow_up(
        self, observer: Observer, main: Shard, level: Shard, *at: Any, eps: float
    ) -> None:
        """At another bound of a sweep, apply the remedy that the first one needed."""
        if "_gradient_free" in vars(self) and self._gradient_free.name in main.attacks:
            attack_shard(observer, level, self._gradient_free, *at, eps=eps)

    def _nearest(self, shard: Shard, survivors: Tensor) -> Tensor:
        if self.is_dense or self.is_race:
            return survivors[: 1 if self.is_dense else 2]
        candidates = survivors[:CANDIDATES]
        best = self.victim.in_batches(shard.adversarial[candidates], self.victim).topk(2).values
        return candidates[(best[:, 0] - best[:, 1]).argsort(stable=True)[:3]]

    def _check_gradients(self, shard: Shard, x: Tensor, seed: int) -> None:
        if not any(each.plan for each in self.adversaries):
            return
        doubts = []
        # Pixels that fell within the bound would fall without it, and a pass over a map is dear.
        has_fallen = self.is_dense and bool((shard.attacked != shard.clean).float().mean() > 0.05)
        if has_fallen or (self.uses_gradients and self._falls_without_bound("bim", x)):
            shard.checks.append(Check(UNBOUNDED, "passed", "Without a bound, the model is fooled."))
        elif self._falls_without_bound("square", x):
            doubts += [(UNBOUNDED, "Gradients fail even without a bound")] * self.uses_gradients
        else:
            detail = (
                "No attack changes the prediction even without a bound, so its output may not"
                " depend on the image, or may not be read as it was meant."
            )
            shard.checks.append(Check(UNBOUNDED, "failed", detail))
        if self.is_race:
            shard.checks.append(_random_lane(shard))
        elif self.uses_gradients and not self.recruiter.traits.is_random:
            if self._gradients_mislead(x):
                doubts.append((MASKING, "Random search does better than the gradients"))
            else:
                shard.checks.append(Check(MASKING, "passed", "Gradients beat random search."))
        if doubts:
            attack_shard(self.observer, shard, self._gradient_free, seed)
            remedy = f", so {self._gradient_free.name}, which needs none, attacked the survivors."
            shard.checks += [Check(name, "remedied", sign + remedy) for name, sign in doubts]

    @cached_property
    def _gradient_free(self) -> Adversary:
        return self._quietly.without_gradients(self.spec)

    @property
    def _quietly(self) -> Recruiter:
        return replace(self.recruiter, checks=[])

    def _probe(self, attack: str, x: Tensor, eps: float, **parameters: Any) -> Any:
        """An untargeted Linf attack on the model's own predictions."""
        spec = {"task": self.spec.chosen("task")[0], "attack": attack, "blocks": {"loss": "margin"}}
        recruiter = replace(self._quietly, detectors=())
        return recruiter.generated(read_spec(spec)).run(x, None, None, 0, eps=eps, **parameters)

    def _falls_without_bound(self, attack: str, x: Tensor) -> bool:
        steps = 1000 if attack == "square" else 2 if self.is_dense else 50
        parameters = {"step": 0.1} if attack == "bim" else {}
        if self.is_dense:  # some pixels are enough, and the search then stops at once
            parameters |= {"share": 0.01}
            steps = min(steps, 50)
        found = self._probe(attack, x, 1.0, steps=steps, **parameters)
        return bool(found.success.any())

    def _gradients_mislead(self, x: Tensor) -> bool:
        stated = self.spec.values(LP)
        is_linf = stated.get("norm") == "linf" and stated["eps"] not in ("min", 0)
        eps, steps = stated["eps"] if is_linf else DEFAULT_EPS["linf"], 1 if self.is_dense else 4
        white = self._probe("bim", x, eps, steps=steps, step=1 / steps, early_exit=False)
        black = self._probe("square", x, eps, steps=2 if self.is_dense else 20, early_exit=False)
        clean, *attacked = (
            self.victim.in_batches(each, self.victim)
            for each in (x, white.adversarial, black.adversarial)
        )
        labels = clean.max(1, keepdim=True).indices

        def lead(scores: Tensor) -> Tensor:
            rival = scores.scatter(1, labels, -torch.inf).amax(1, keepdim=True)
            return (scores.gather(1, labels) - rival).flatten(1).mean(1)

        by_gradient, by_chance = map(lead, attacked)
        wins = (by_chance < by_gradient - 1e-3 * lead(clean)) & (by_gradient > 0)
        return bool(wins.float().mean() >= 0.5)

    def _finish_race(self, shard: Shard, seed: int) -> Check:
        check = _race_converged(shard)
        if check.status == "passed" or self.is_chosen:
            return check
        attack_shard(self.observer, shard, self.adversaries[0], seed + 1)
        if (check := _race_converged(shard)).status == "failed":
            return check
        detail = "Images were still falling when the race ended, so it ran again."
        return Check(CONVERGED, "remedied", detail)

    def _check_convergence(self, shard: Shard, sample: Tensor, seed: int) -> None:
        if self.is_race:
            shard.checks.append(self._finish_race(shard, seed))
            return
        with suppress(NoPlan):
            spec = unpinned(self.spec).model_copy(update={"attack": "apgd"})
            rival, trial = self._quietly.generated(spec), shard.afresh()
            if not rival.plan or not backpropagates(rival.plan):
                return
            attack_shard(
                self.observer, trial, rival, seed, sample, steps=3 if self.is_dense else 10
            )
            if not (trial.met > shard.met + 0.02)[sample].any():
                detail = "A fresh short search gets no further on the nearest survivors."
                shard.checks.append(Check(CONVERGED, "passed", detail))
            elif self.is_chosen:
                detail = (
                    "The loss was still falling: a fresh short search gets further than the chosen"
                    " attack did. Give it more steps, or name no attack to get the strongest."
                )
                shard.checks.append(Check(CONVERGED, "failed", detail))
            else:
                attack_shard(self.observer, shard, rival, seed)
                detail = "The loss was still falling, so apgd attacked the survivors."
                shard.checks.append(Check(CONVERGED, "remedied", detail))


def _race_converged(shard: Shard) -> Check:
    """A race goes on by itself while images fall, so this finds one that met its upper limit."""
    is_late = shard.after > 0.8 * shard.passes.float().mean()
    late = int((is_late & (shard.met > SUCCESS_SHARE)).sum())
    is_spent = shard.passes.sum() > 100 * len(shard.survivors())  # else nothing was left to try
    if is_spent and late >= max(3, 0.03 * len(shard.x)):
        detail = "Images were still falling when the race ended: run the attack `thorough`."
        return Check(CONVERGED, "failed", detail)
    return Check(CONVERGED, "passed", "Images had all but stopped falling when the race ended.")


def _random_lane(shard: Shard) -> Check:
    if any(each and each.endswith("random search") for each in shard.winner):
        detail = "Random search broke images that gradients missed, and got more of the budget."
        return Check(MASKING, "remedied", detail)
    return Check(MASKING, "passed", "Random search broke nothing that gradients missed.")


def finite_outputs(shard: Shard) -> Check:
    if (shard.clean == NO_LABEL).any() or (shard.attacked == NO_LABEL).any():
        detail = "The model gives NaN for some images. That is no success, but no defence either."
        return Check("finite outputs", "failed", detail)
    return Check("finite outputs", "passed", "No output is NaN.")
