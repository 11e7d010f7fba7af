"""What an attack really does, found by running it against an instrumented model."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from advgen.knowledge.classification.instrumented_model import (
    CLASSES,
    Answer,
    Attack,
    Instrument,
    Run,
)
from advgen.knowledge.classification.perturbations import confinement, is_shared, size_of
from advgen.knowledge.classification.result import Classification, draft, evidence_of

Support = tuple[str, str]  # an option id, and the observation behind it

_ENOUGH_FOOLED = 4  # of one label, before their agreement can be told from chance


def observe(attack: Attack, shape: tuple[int, int, int]) -> Classification:
    _check_signature(attack)
    instrument = Instrument(shape)
    x, run = instrument.x, instrument.run(attack)
    access = list(_access(instrument, attack, run))
    goal = list(_goal(instrument, run))
    if not _fooled(instrument, run).any() and (aimed := _aimed_at_y(instrument, attack)):
        run, goal = aimed, [("specificity.static-target", "It takes y for the classes to reach.")]
    assert run.adversarial is not None
    observed: dict[str, Any] = {
        "images": len(x),
        "fooled": int(_fooled(instrument, run).sum()),
        "queries": run.forward / len(x),
        "gradients": run.backward / len(x),
    }
    if torch.equal(run.adversarial, x):
        return Classification("behaviour", False, "It changed no image.", observed=observed)

    supports = [*access, *goal, *_scope(x, run.adversarial)]
    supports.append(("input-constraint.digital", "It returns pixel values."))
    if region := confinement(x, run.adversarial):
        supports.append(("input-constraint.spatial", region))
    if size := size_of(x, run.adversarial):
        supports.append(("imperceptibility.lp", size.support))
        observed |= {"norm": size.norm, "eps": size.eps}
    evidence, norms = evidence_of(supports), [size.norm] if size else []
    spec = draft(evidence, "classification", norms)
    if size and size.eps:
        spec = spec.having("imperceptibility.lp", eps=size.eps)
    reason = (
        "It fooled {fooled} of {images} images of a small classifier, with {queries:g} queries and"
        " {gradients:g} gradients for each."
    ).format(**observed)
    if not access:
        reason += " It takes no gradients, but no seed repeats it, so what it reads is unknown."
    return Classification(
        "behaviour",
        True,
        reason,
        evidence,
        "classification",
        norms,
        spec.to_dict(),
        observed=observed,
    )


def _check_signature(attack: Attack) -> None:
    try:
        inspect.signature(attack).bind("model", "x", "y")
    except TypeError as error:
        raise ValueError(
            f"this attack cannot be called as attack(model, x, y): {error}. Wrap it in a function,"
            " as in `lambda model, x, y: PGD(model)(x, y)`"
        ) from None


def _access(instrument: Instrument, attack: Attack, run: Run) -> Iterator[Support]:
    """Take information away, and see whether the attack, with the same seed, notices."""
    if run.backward:
        yield "model-knowledge.white-box", "It differentiates the model."
        yield "model-basis.victim-model", "It differentiates the model."
        if run.builds_graph_of_gradient:
            yield "optimization.second-order", "It keeps the graph of its gradients."
        else:
            yield "optimization.first-order", "It takes gradients, and no gradients of those."
        return

    def diverges(again: Run) -> bool:
        return again.queries[-1:] != run.queries[len(again.queries) - 1 : len(again.queries)]

    def labels_only(_: Tensor, scores: Tensor) -> Tensor:
        return functional.one_hot(scores.argmax(1), CLASSES).to(scores)

    def other_labels(images: Tensor, scores: Tensor) -> Tensor:
        is_clean = (images.flatten(1)[:, None] == instrument.x.flatten(1)).all(2).any(1)
        return scores.where(is_clean[:, None], scores.roll(1, 1))

    if not run.forward:
        yield "model-knowledge.full-black-box", "It never calls the model."
    elif not _run_or_fail(instrument, attack, labels_only, diverges).repeats(run):
        if instrument.run(attack, stop=diverges).repeats(run):
            yield "model-knowledge.output-transparent", "It acts otherwise if shown labels alone."
            yield "model-basis.victim-model", "It reads the model's scores."
    elif _run_or_fail(instrument, attack, other_labels, diverges).ends_like(run):
        yield "model-knowledge.full-black-box", "Its result does not depend on the answers."
    else:
        yield "model-knowledge.label-only", "It reacts to other labels, but not to other scores."
        yield "model-basis.victim-model", "It reads the model's labels."


def _run_or_fail(
    instrument: Instrument, attack: Attack, answer: Answer, stop: Callable[[Run], bool]
) -> Run:
    """An attack that worked before and breaks on other answers has noticed them."""
    try:
        return instrument.run(attack, answer=answer, stop=stop)
    except Exception:
        return Run()


def _fooled(instrument: Instrument, run: Run) -> Tensor:
    return _reached(instrument, run) != instrument.y


def _reached(instrument: Instrument, run: Run) -> Tensor:
    assert run.adversarial is not None
    return instrument.scores(run.adversarial).argmax(1)


def _aimed_at_y(instrument: Instrument, attack: Attack) -> Run | None:
    wanted = instrument.y.flip(0)
    run = instrument.run(attack, y=wanted)
    return run if (_reached(instrument, run) == wanted).sum() >= _ENOUGH_FOOLED else None


def _goal(instrument: Instrument, run: Run) -> Iterator[Support]:
    """An image may get stuck in another class on its way to a target, so not all must agree."""
    reached, fooled, y = _reached(instrument, run), _fooled(instrument, run), instrument.y
    groups = [reached[fooled & (y == label)] for label in y.unique()]
    groups = [group for group in groups if len(group) >= _ENOUGH_FOOLED]
    if not groups:
        return
    agreeing = sum(int(group.bincount().max()) for group in groups) / sum(map(len, groups))
    least_likely = (reached == instrument.scores(instrument.x).argmin(1))[fooled].float().mean()
    if agreeing >= 0.8:
        yield "specificity.static-target", "Images of one label end in one class."
    elif least_likely >= 0.6:
        yield "specificity.static-target", "Images end in their least likely class."
    else:
        yield "specificity.untargeted", "Images of one label end in different classes."


def _scope(x: Tensor, adversarial: Tensor) -> Iterator[Support]:
    if is_shared(x, adversarial):
        yield "scope.universal", "Every image gets the same perturbation."
    else:
        yield "scope.individual", "Each image gets a perturbation of its own."
