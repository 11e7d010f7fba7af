"""Generate an attack, run it, and report only what independent code has confirmed."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from advgen.evaluation.adversaries import Adversary, Attack, Recruiter
from advgen.evaluation.data import Data, as_data
from advgen.evaluation.errors import InputError
from advgen.evaluation.measures import region_of
from advgen.evaluation.observer import Observer
from advgen.evaluation.perturbation import Perturbation
from advgen.evaluation.preparing import (
    adapt,
    caveats,
    check_classes,
    with_detectors,
    with_surrogate_basis,
)
from advgen.evaluation.probing import Traits, probe
from advgen.evaluation.progress import Progress
from advgen.evaluation.result import Evaluation
from advgen.evaluation.scoring import apply_shared, attack_each, open_shard
from advgen.evaluation.splitting import split
from advgen.evaluation.subject import Subject
from advgen.ontology.document import Source
from advgen.ontology.spec import Spec
from advgen.synthesizer.constraints import is_printed
from advgen.synthesizer.filling import fill
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import read_spec
from advgen.templates.blocks.model import borrowed

PROBE_IMAGES = 2


def evaluate(
    spec: Source | Spec,
    model: Any,
    x: Any,
    y: Any = None,
    attack: Attack | Sequence[Attack] | None = None,
    fit: Any = None,
    surrogate: Any = None,
    seed: int = 0,
    fast: bool = True,
    *,
    detectors: Any = (),
    class_names: Sequence[str] | None = None,
    tags: Sequence[Any] | None = None,
    extensions: Extensions = (),
    progress: Progress | None = None,
) -> Evaluation:
    """Attack `model` on the images `x`, which are float NCHW in [0, 1].

    Without `y`, the model's own predictions serve as labels. `attack` is a preset's name, a
    callable `(model, x, y)`, or a list of those; without it the strongest that the spec allows is
    played. A shared perturbation is fitted on `fit`, `(x, y)` or `(x, y, tags)`, and scored on `x`.
    Each of `detectors` maps images to one number or boolean each, and fires above zero.
    """
    started = time.perf_counter()
    stated, data = read_spec(spec, extensions), as_data(x, y, tags)
    fit = None if fit is None else as_data(*fit) if isinstance(fit, tuple | list) else as_data(fit)
    progress = progress or Progress()
    victim = Subject(model, progress.passed)
    others = surrogate if isinstance(surrogate, list | tuple | torch.nn.ModuleList) else [surrogate]
    surrogates = [Subject(each, progress.passed) for each in others if each is not None]
    is_one = callable(detectors) and not isinstance(detectors, torch.nn.ModuleList)
    detectors = [detectors] if is_one else list(detectors or ())
    stated = with_detectors(stated, detectors)
    with borrowed(seed, victim, *surrogates, *detectors):
        sample = data.images(torch.arange(min(PROBE_IMAGES, len(data)), device="cpu"))
        traits = probe(victim, sample)
        names = class_names or getattr(model, "class_names", None)
        if surrogates and not stated.chosen("model-basis"):
            stated = with_surrogate_basis(stated)
        stated = adapt(stated, victim, traits, names, fit or data)
        recruiter = Recruiter(victim, traits, sample, surrogates, extensions, detectors)
        adversaries = recruiter.recruit(stated, attack)
        plan = next((each.plan for each in adversaries if each.plan), None)
        filled = plan.spec if plan else fill(stated, Spec())
        check_classes(filled, traits, len(data))
        region_of(filled, *sample.shape[2:])  # one that does not fit fails before any attack
        observer = Observer(filled, victim, detectors, traits.is_random)
        observer.alarms(sample)  # and so does a detector that cannot be read
        result = Evaluation(stated, filled, seed, adversaries, data, recruiter.notes, names)
        result.notes += caveats(filled)
        if data.y is None:
            result.notes.append(
                "There are no labels, so the model's own predictions serve as such."
            )
        _run(result, observer, traits, fit, progress)
    result.total_passes, result.seconds = victim.passes, time.perf_counter() - started
    return result


def _run(
    result: Evaluation, observer: Observer, traits: Traits, fit: Data | None, progress: Progress
) -> None:
    spec, data, adversaries = result.spec, result.data, result.adversaries
    if "scope.individual" in spec:
        if fit is not None:
            result.notes.append("Individual scope fits on no other images, so `fit` went unused.")
    else:
        progress.stage("Fitting", None)
        result.perturbation = _fit_shared(result, observer.victim, _only(adversaries), fit)
    progress.stage("Scoring" if result.perturbation else "Attacking", len(data))
    for number, index in enumerate(data.shards()):
        shard = open_shard(observer, traits, data, index)
        if result.perturbation:
            apply_shared(observer, shard, adversaries[0].name, result.perturbation)
        else:
            attack_each(observer, traits, shard, adversaries, result.seed + number)
        # Random models and views are scored on draws that had no part in choosing the images.
        draws = [
            observer.draw(shard.x, shard.adversarial, shard.places) for _ in range(observer.draws)
        ]
        result.add(shard, draws or [(shard.clean, shard.attacked)])
        progress.finished(len(index))


def _only(adversaries: list[Adversary]) -> Adversary:
    if len(adversaries) > 1 or adversaries[0].plan is None:
        raise InputError("a shared scope takes one generated attack, since it has one perturbation")
    return adversaries[0]


def _fit_shared(
    result: Evaluation, victim: Subject, adversary: Adversary, fit: Data | None
) -> Perturbation:
    chosen = split(result.spec, victim, result.data, fit)
    result.scored, result.inside = chosen.scored, chosen.inside
    result.notes += chosen.notes
    fitted = adversary.run(chosen.fit.x, chosen.fit.y, None, result.seed)
    result.fit_queries, result.fit_passes = fitted.queries, fitted.passes
    assert adversary.plan
    delta = fitted.delta
    if is_printed(result.spec):  # so that what is stored, scored and printed is the same
        delta = ((delta + 0.5) * 255).round() / 255 - 0.5
    return Perturbation.of(adversary.plan, delta, result.data.x[0].shape)
