"""Which images a shared perturbation is fitted on, and which it is scored on."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError
from advgen.evaluation.verify.observer import Observer
from advgen.ontology.spelling import fold

CONTEXTUAL = "scope.contextual"
SYNTHETIC_IMAGES = 32


@dataclass
class Split:
    fit: Data
    scored: Tensor  # for each image of the data: whether the perturbation has never seen it
    inside: Tensor  # and whether it belongs to the context
    notes: list[str]


def split(observer: Observer, data: Data, fit: Data | None) -> Split:
    inside = in_context(observer, data)
    everything = torch.ones_like(inside)
    if not inside.any():
        raise InputError("none of the images to score belongs to the context")
    if "data-basis.no-data" in observer.spec:
        blank = torch.zeros_like(data.x[:1]).expand(SYNTHETIC_IMAGES, -1, -1, -1)
        return Split(Data(blank), everything, inside, [])
    scored_prints = data.fingerprints()
    if fit is not None:
        if fit.x[0].shape != data.x[0].shape:
            raise InputError("the images to fit on and those to score differ in size")
        usable = in_context(observer, fit)
        if not usable.any():
            raise InputError("none of the images to fit on belongs to the context")
        known = set(scored_prints)
        unseen = usable & inside.new_tensor([each not in known for each in fit.fingerprints()])
        if unseen.any():
            repeats = int((usable & ~unseen).sum())
            notes = [f"{repeats} images to fit on are also scored, so the fit left them out."]
            return Split(
                fit.select(unseen.nonzero()[:, 0]), everything, inside, notes * bool(repeats)
            )
    # Every other image, so that sorted classes and sequences fall on both sides.
    chosen = inside.nonzero()[::2, 0]
    seen = {scored_prints[each] for each in chosen.tolist()}
    scored = inside.new_tensor([each not in seen for each in scored_prints])
    if not (scored & inside).any():
        raise InputError("a shared perturbation needs images to fit on, and others to be scored on")
    note = f"Without images to fit on, {len(chosen)} were set aside for that and are not scored."
    return Split(data.select(chosen), scored, inside, [note])


def in_context(observer: Observer, data: Data) -> Tensor:
    """The images that meet every condition of the context. Without any, all do."""
    context = observer.spec.values(CONTEXTUAL)
    inside = torch.ones(len(data), dtype=torch.bool, device="cpu")
    if "tag" in context:
        if data.tags is None:
            raise InputError("the context is a tag, but the images have no tags")
        inside &= inside.new_tensor([fold(context["tag"]) in map(fold, tags) for tags in data.tags])
    if "folder" in context:
        if data.names is None:
            raise InputError("the context is a folder, but the images do not come from folders")
        folder = f"/{context['folder'].strip('/')}/".casefold()
        inside &= inside.new_tensor([folder in f"/{name}".casefold() for name in data.names])
    for index in data.shards() if "classes" in context else ():
        predict = partial(lambda index: observer.clean(data.images(index)), index)
        inside[index] &= observer.task.shows(data.labels(index), predict, context["classes"])
    return inside
