"""After an attack: looking for the signs that it failed, and applying their remedies.

The checks are short attacks on a few survivors. They count as passes, but not towards the figures.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.attacks.attack import Attack, expected_passes
from advgen.evaluation.attacks.builder import AttackBuilder
from advgen.evaluation.attacks.execution import attack_shard
from advgen.evaluation.attacks.limits import limits_of
from advgen.evaluation.attacks.pinning import backpropagates
from advgen.evaluation.attacks.shard import Shard
from advgen.evaluation.attacks.threat_model import WHITE_BOX, is_minimal, unpinned
from advgen.evaluation.checks import CONVERGED, MASKING, Check
from advgen.evaluation.verify.observer import Observer
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import ATTENTION, DEFAULT_EPS, DETECTOR, LP, PHYSICAL
from advgen.synthesizer.plan import NoPlan, best_plan, read_spec

UNBOUNDED = "without a bound"
CANDIDATES = 64  # survivors, of which those nearest to the goal are probed
NOTABLE_SHARE = 0.02  # of a goal
LONGER, LEAST_PASSES = 4, 80  # of the run that a capped one is held against


@dataclass(frozen=True)
class Effort:
    images: int
    steps: int  # with gradients; a search without them gets five times as many


# A graded output, such as a label map, is costly, and shows on one image what a label cannot.
EFFORT = {False: Effort(images=3, steps=10), True: Effort(images=1, steps=3)}


@dataclass
class SanityChecks:
    observer: Observer
    builder: AttackBuilder
    attacks: list[Attack]  # without tuning
    is_chosen: bool  # by the user, whose attack is then reported as it is

    def __post_init__(self) -> None:
        self.spec, self.victim = self.observer.spec, self.observer.victim
        self.effort = EFFORT[self.observer.task.is_graded]
        self.is_race = any(each.lanes for each in self.attacks)
        plans = [each.plan for each in self.attacks if each.plan and each.model is self.victim]
        self.uses_gradients = any(map(backpropagates, plans))
        # Under black-box access, a probe with gradients would see more than the adversary may.
        self.is_white_box = WHITE_BOX in self.spec and self.builder.traits.has_scores

    def before_fitting(self, shard: Shard, images: int) -> list[Check]:
        """For a shared perturbation, which will be fitted on so many images."""
        checks = self._cap_on_fit(images)
        sample = shard.survivors()[: self.effort.images]
        if self.is_white_box and self.uses_gradients and not self.builder.traits.is_random:
            if len(sample) and self._gradients_mislead(shard, sample):
                detail = "Random search does better than the gradients that the fit relies on."
                return [*checks, Check(MASKING, "failed", detail)]
            checks.append(Check(MASKING, "passed", "Gradients do better than random search."))
        return checks

    def review(self, shard: Shard, seed: int) -> None:
        """Adds its checks to the shard."""
        survivors = shard.survivors()
        if is_minimal(self.spec) and not len(survivors):
            survivors = (shard.size > 0).nonzero()[:, 0]
        if not len(survivors):
            return
        sample = self._nearest(shard, survivors)
        if self.is_white_box and any(each.plan for each in self.attacks):
            self._check_gradients(shard, sample, seed)
        if self._met_the_cap(shard):
            shard.checks.append(self._against_longer_run(shard, sample, seed))
        elif WHITE_BOX in self.spec and not self.builder.has_gradients:
            shard.checks.append(self._without_gradients_converged(shard, sample, seed))
        elif self.is_white_box and self.is_chosen and not self.is_race:
            self._against_fresh_search(shard, sample, seed)

    def _nearest(self, shard: Shard, survivors: Tensor) -> Tensor:
        if self.observer.task.is_graded or len(survivors) <= self.effort.images:
            return survivors[: self.effort.images]
        if (self.is_race and not self.spec.passes) or not self.builder.traits.has_scores:
            return survivors[: self.effort.images - 1]
        candidates = survivors[:CANDIDATES]
        margins = self._margins(shard, candidates, shard.adversarial)
        return candidates[margins.argsort(stable=True)[: self.effort.images]]

    def _margins(self, shard: Shard, which: Tensor, images: Tensor) -> Tensor:
        """Zero where the scores cannot tell: they are hidden, or in another frame than the goal."""
        if shard.labels_move or not self.builder.traits.has_scores:
            return torch.zeros_like(which, dtype=torch.float32)
        scores = self.victim.in_batches(images[which], self.victim.scores)
        return shard.goal.rows(which).margin(scores)

    def _trial(
        self, shard: Shard, sample: Tensor, spec: Spec, seed: int, **parameters: Any
    ) -> Shard:
        """Another attack on some images, which leaves the shard as it is."""
        detectors = self.observer.detectors if DETECTOR in spec else ()
        observer = replace(self.observer, spec=spec, detectors=detectors)
        trial = shard.some_afresh(sample)
        attack_shard(observer, trial, self.builder.extra(spec), seed, **parameters)
        return trial

    # Gradient masking

    def _check_gradients(self, shard: Shard, sample: Tensor, seed: int) -> None:
        doubts, x = [], shard.x[sample]
        # What fell within the bound would fall without it.
        gained = shard.met - shard.goal.share_met(shard.unattacked)
        is_telling = self.is_race or self.observer.task.is_graded
        has_fallen = is_telling and float(gained.mean()) > NOTABLE_SHARE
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
        if self.is_race:  # which has lanes that need no gradients
            return
        if self.uses_gradients and not self.builder.traits.is_random:
            if self._gradients_mislead(shard, sample):
                doubts.append((MASKING, "Random search does better than the gradients"))
            else:
                shard.checks.append(Check(MASKING, "passed", "Gradients beat random search."))
        if doubts and self.spec.passes:
            advice = ". Without `passes`, an attack that needs none would take the survivors."
            shard.checks += [Check(name, "failed", sign + advice) for name, sign in doubts]
        elif doubts:
            attack_shard(self.observer, shard, self.gradient_free, seed)
            shard.had_follow_up = True
            remedy = f", so {self.gradient_free.name}, which needs none, attacked the survivors."
            shard.checks += [Check(name, "remedied", sign + remedy) for name, sign in doubts]

    @cached_property
    def gradient_free(self) -> Attack:
        """What follows a chosen attack whose gradients mislead."""
        return self.builder.without_gradients(self.spec)

    def _falls_without_bound(self, name: str, x: Tensor) -> bool:
        """Whether any change at all alters the model's own prediction."""
        spec = {"task": self.builder.traits.task, "attack": name, "blocks": {"loss": "margin"}}
        attack, steps = self.builder.extra(read_spec(spec)), self.effort.steps
        parameters: dict[str, float] = (
            {"steps": steps**3} if name == "square" else {"steps": steps**2 // 2, "step": 0.1}
        )
        if attack.takes("share"):  # a part of a graded output is enough
            parameters["share"] = 0.01
        return bool(attack.run(x, None, None, 0, eps=1.0, **parameters).success.any())

    def _gradients_mislead(self, shard: Shard, sample: Tensor) -> bool:
        """Whether a short random search beats a few steps, in the measure of the spec."""
        spec, steps = self._plain_threat_model(shard, sample), self.effort.steps // 2
        pinned = {"blocks": {"loss": "margin"}, "parameters": {"early_exit": False}}
        white, black = (spec.model_copy(update=pinned | {"attack": a}) for a in ("bim", "square"))
        try:
            trials = (
                self._trial(shard, sample, white, 0, steps=steps, step=1 / steps),
                self._trial(shard, sample, black, 0, steps=4 * steps),
            )
        except NoPlan:
            return False
        rows = torch.arange(len(sample), device="cpu")
        clean = self._margins(trials[0], rows, trials[0].x)
        by_gradient, by_chance = (self._margins(each, rows, each.adversarial) for each in trials)
        wins = by_chance < by_gradient - 1e-3 * clean
        if shard.labels_move:
            wins = trials[1].met > trials[0].met + NOTABLE_SHARE
        return bool(wins.float().mean() >= 0.5)

    def _plain_threat_model(self, shard: Shard, sample: Tensor) -> Spec:
        """The same goal and measure for single images, with a bound and nothing else in the way."""
        spec = unpinned(self.spec).model_copy(update={"passes": None})
        dimensions = "scope", "model-basis", "data-basis"
        others = [f"{each}.{name}" for each in dimensions for name in spec.chosen(each)]
        spec = spec.without(*others, DETECTOR, PHYSICAL, "imperceptibility.output")
        for option in LP, ATTENTION:
            if (values := spec.values(option)).get("eps") == "min":
                usual = DEFAULT_EPS[values.get("norm") or values["measure"]]
                eps = 0.5 * float(shard.size[sample].mean()) or usual
                eps = math.ceil(eps) if values.get("norm") == "l0" else eps
                spec = spec.having(option, eps=eps, **dict.fromkeys(values.keys() & {"penalty"}))
        return spec

    # Convergence

    def _met_the_cap(self, shard: Shard) -> bool:
        """A limit on queries belongs to the adversary, and a cap on passes does not."""
        limits = limits_of(self.spec)
        if "passes" not in limits or limits["passes"] >= limits.get("queries", math.inf):
            return False
        # A schedule ends early by the cost of a step.
        return 2 * int(shard.passes.max()) + LEAST_PASSES // LONGER > limits["passes"]

    def _against_longer_run(self, shard: Shard, sample: Tensor, seed: int) -> Check:
        assert self.spec.passes
        passes = max(LONGER * self.spec.passes, LEAST_PASSES)
        spec = unpinned(self.spec).model_copy(update={"passes": passes})
        if self._gets_further(shard, sample, self._trial(shard, sample, spec, seed)):
            detail = (
                f"The attack had not converged when it met the cap of {self.spec.passes} passes:"
                f" with {passes} it gets further. Raise `passes`, or leave it out."
            )
            return Check(CONVERGED, "failed", detail)
        return Check(CONVERGED, "passed", f"With {passes} passes, some survivors fare no worse.")

    def _without_gradients_converged(self, shard: Shard, sample: Tensor, seed: int) -> Check:
        """Whoever has the weights can do better than queries, unless more of those add nothing."""
        passes = max(LONGER * int(shard.passes[sample].max()), LEAST_PASSES)
        spec, sample = unpinned(self.spec).model_copy(update={"passes": passes}), sample[:2]
        is_guided = self.attacks[0].provides("scores")
        if is_guided and not self._gets_further(
            shard, sample, self._trial(shard, sample, spec, seed)
        ):
            return Check(
                CONVERGED, "passed", f"With {passes} queries, some survivors fare no worse."
            )
        detail = (
            "No gradient could be recovered from the model, and the search without them has not"
            " converged, so a white-box adversary may do better. Give a differentiable version of"
            " the model, or state the black-box access that the figure is to hold for."
        )
        return Check(CONVERGED, "failed", detail)

    def _gets_further(self, shard: Shard, sample: Tensor, trial: Shard) -> bool:
        if self.observer.draws:
            more = self._mean_met(trial, slice(None)) - self._mean_met(shard, sample)
            return more > 4 / self.observer.draws
        if is_minimal(self.spec):
            was_larger = ~shard.is_broken[sample] | (trial.size < 0.95 * shard.size[sample])
            return bool((trial.is_broken & was_larger).any())
        if (trial.met > shard.met[sample] + NOTABLE_SHARE).any():
            return True
        # A margin that is still closing fast would be gone in a yet longer run.
        rows = torch.arange(len(sample), device="cpu")
        clean, after = (self._margins(trial, rows, each) for each in (trial.x, trial.adversarial))
        gain = self._margins(shard, sample, shard.adversarial) - after
        return bool(((gain > 0.25 * (clean - after)) & (gain > 0.5 * after) & (after > 0)).any())

    def _mean_met(self, shard: Shard, which: Any) -> float:
        observer, x, goal = self.observer, shard.x[which], shard.goal.rows(which)
        places = None if shard.places is None else shard.places[which]
        views = (observer.view(x) for _ in range(observer.draws))
        draws = [observer.attacked(shard.adversarial[which], view, places) for view in views]
        return float(torch.stack([goal.share_met(each) for each in draws]).mean())

    def _cap_on_fit(self, images: int) -> list[Check]:
        plan, limits = self.attacks[0].plan, limits_of(self.spec)
        if (
            not plan
            or "passes" not in limits
            or limits["passes"] >= limits.get("queries", math.inf)
        ):
            return []
        uncapped = best_plan(
            plan.stated.model_copy(update={"passes": None}), self.builder.extensions
        )
        if (needed := expected_passes(uncapped, images) / images) <= limits["passes"]:
            return []
        detail = (
            f"The cap of {limits['passes']} passes ended the fit before it had converged; it takes"
            f" about {needed:.0f} for each image. Raise `passes`, or leave it out."
        )
        return [Check(CONVERGED, "failed", detail)]

    def _against_fresh_search(self, shard: Shard, sample: Tensor, seed: int) -> None:
        if is_minimal(self.spec) or self.observer.draws:
            return
        with suppress(NoPlan):
            spec = unpinned(self.spec).model_copy(update={"attack": "apgd", "passes": None})
            rival = self.builder.extra(spec)
            if not rival.plan or not backpropagates(rival.plan):
                return
            trial = self._trial(shard, sample, spec, seed, steps=self.effort.steps)
            if not (trial.met > shard.met[sample] + NOTABLE_SHARE).any():
                detail = "A fresh short search gets no further on the nearest survivors."
                shard.checks.append(Check(CONVERGED, "passed", detail))
            else:
                detail = (
                    "The loss was still falling: a fresh short search gets further than the chosen"
                    " attack did. Give it more steps, or name no attack to get the strongest."
                )
                shard.checks.append(Check(CONVERGED, "failed", detail))


def output_checks(observer: Observer, shard: Shard) -> list[Check]:
    """What would make a model look robust under any attack."""
    if observer.task.has_nan(shard.clean) or observer.task.has_nan(shard.attacked):
        detail = "The model gives NaN for some images. That is no success, but no defence either."
        checks = [Check("finite outputs", "failed", detail)]
    else:
        checks = [Check("finite outputs", "passed", "No output is NaN.")]
    if len(shard.x) > 1 and shard.unattacked["detected"].float().mean() > 0.5:
        detail = (
            "An attack detector fires on most clean images, so it would stop their use as well as"
            " any attack. It has to return more than 0 only where it fires."
        )
        checks.append(Check("false alarms", "failed", detail))
    return checks
