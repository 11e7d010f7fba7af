"""Generate an attack, run it, and report only what independent code has confirmed."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation import resuming
from advgen.evaluation.adversaries import Adversary, Attack
from advgen.evaluation.auditing import Auditor
from advgen.evaluation.data import as_data
from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.fingerprints import modules_in
from advgen.evaluation.loading.normalising import Statistic, normalised
from advgen.evaluation.measures import region_of
from advgen.evaluation.observer import Observer
from advgen.evaluation.png import require_storable, write_png
from advgen.evaluation.preparing import (
    adapt,
    caveats,
    check_classes,
    with_detectors,
    with_surrogate_basis,
)
from advgen.evaluation.probing import probe
from advgen.evaluation.progress import Progress
from advgen.evaluation.recruiting import Recruiter
from advgen.evaluation.result import Evaluation
from advgen.evaluation.run_folder import PARTS, write_files
from advgen.evaluation.running import Runner
from advgen.evaluation.setup import describe, digests, require_same
from advgen.evaluation.store import FolderStore, Store
from advgen.evaluation.subject import Subject
from advgen.evaluation.sweeping import Sweep, bounds_of
from advgen.evaluation.team import Team
from advgen.ontology.document import Source
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import fill
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import best_plan, read_spec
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
    fast: bool | str = True,
    *,
    detectors: Any = (),
    class_names: Sequence[str] | None = None,
    tags: Sequence[Any] | None = None,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    sweep: Sweep = None,
    out: str | os.PathLike[str] | None = None,
    png: bool = False,
    shard_size: int | None = None,
    distributed: bool = False,
    allow_chance: bool = False,
    extensions: Extensions = (),
    progress: Progress | None = None,
    command: Sequence[str] | None = None,
) -> Evaluation:
    """Attack `model` on the images `x`, which are float NCHW in [0, 1].

    Without `y`, the model's own predictions serve as labels. `attack` is a preset's name, a
    callable `(model, x, y)`, or a list of those; without it the strongest that the spec allows is
    played. A shared perturbation is fitted on `fit`, `(x, y)` or `(x, y, tags)`, and scored on `x`.
    With `out`, results are written there as they come, and an unfinished run is taken up again.
    docs/evaluation.md has the other arguments.
    """
    started = time.perf_counter()
    stated, progress = read_spec(spec, extensions), progress or Progress()
    names = class_names or getattr(model, "class_names", None)
    reading: dict[str, Any] = {"class_names": names, "mean": mean, "std": std}
    data = as_data(x, y, tags, **reading)
    names = names or data.class_names
    if fit is not None:
        fit = as_data(*(fit if isinstance(fit, tuple | list) else [fit]), **reading)
    if shard_size is not None and shard_size < 1:
        raise InputError("a shard holds at least one image")
    team, shard_size = Team.of(distributed), shard_size or data.shard_size()
    victim = Subject(normalised(model, mean, std), progress.passed)
    others = surrogate if isinstance(surrogate, list | tuple | torch.nn.ModuleList) else [surrogate]
    surrogates = [Subject(each, progress.passed) for each in others if each is not None]
    is_one = callable(detectors) and not isinstance(detectors, torch.nn.ModuleList)
    detectors = [detectors] if is_one else list(detectors or ())
    stated = with_detectors(stated, detectors)
    if surrogates and not stated.chosen("model-basis"):
        stated = with_surrogate_basis(stated)
    attacks = list(attack) if isinstance(attack, list | tuple) else [attack]
    networks = [victim.model, *(each.model for each in surrogates), *detectors]
    folder = Path(out) if out is not None and team.is_first else None
    with ExitStack() as stack:
        stack.enter_context(borrowed(seed, *(m for n in [model, *networks] for m in modules_in(n))))
        if folder:
            stack.enter_context(resuming.claimed(folder))
        sample = data.images(torch.arange(min(PROBE_IMAGES, len(data)), device="cpu"))
        traits = probe(victim, sample, _is_white_box(stated, attacks, extensions))
        stated = adapt(stated, victim, traits, names, fit or data)
        recruiter = Recruiter(victim, traits, sample, surrogates, extensions, detectors)
        recruiter.is_spread = team.size > 1
        plain = recruiter.recruit(stated, attacks)
        filled = recruiter.filled or fill(stated, Spec())
        check_classes(filled, traits, len(data), names)
        bounds = bounds_of(sweep, filled, plain)
        # What cannot work fails now, before any attack.
        region_of(filled, *sample.shape[2:])
        observer = Observer(filled, victim, detectors, traits.is_random)
        observer.alarms(sample)
        if png:
            require_storable(filled, sample.shape[1])

        setup = describe(attacks, shard_size, victim.placed(sample).device, command)
        if out is not None or team.size > 1:
            progress.stage("Reading", None)
            settings = [seed, fast, shard_size, bounds, setup["attacks"], names and list(names)]
            setup["inputs"] = digests(filled, plain, networks, data, fit, settings)
            require_same(setup["inputs"], team.from_first(setup["inputs"]), "the processes have")
        if earlier := folder and resuming.resumed(folder, setup):
            setup["tunings"] = earlier["tunings"]
        elif team.is_first:
            setup["tunings"] = [_tuning(recruiter, each, fast, len(fit or data)) for each in plain]
        setup["tunings"] = team.from_first(setup.get("tunings"))
        adversaries = list(map(recruiter.tuned, plain, setup["tunings"]))
        setup["tunings"] = [each.tuning for each in adversaries]
        if folder and not earlier:
            resuming.begin(folder, setup)

        in_memory = isinstance(data.x, Tensor) or len(data) <= shard_size
        store = FolderStore(folder / PARTS) if folder else Store() if in_memory else FolderStore()
        notes = [*data.notes, *(fit.notes if fit else ()), *caveats(filled, data.y is not None)]
        checks = [*traits.checks, *recruiter.checks]
        result = Evaluation(
            stated, observer, seed, adversaries, data, store, checks, notes, setup, bounds, names
        )
        is_chosen = any(attacks) or bool(stated.attack or stated.blocks or stated.parameters)
        auditor = Auditor(observer, recruiter, plain, is_chosen)
        stops = not allow_chance and (data.names is not None or not isinstance(data.x, Tensor))
        Runner(result, auditor, team, progress, stops).run(fit, shard_size)
        result.total_passes += victim.meter.passes
        result.seconds = time.perf_counter() - started
        if folder:
            progress.stage("Writing", None)
            if png:
                write_png(result, folder / "png")
            write_files(result, folder)
    return result


def _is_white_box(stated: Spec, attacks: list[Any], extensions: Extensions) -> bool:
    """A preset may fill in less knowledge than the default."""
    if not stated.chosen("model-knowledge"):
        name = next((each for each in attacks if isinstance(each, str)), stated.attack)
        stated = fill(stated, best_plan(name, extensions).spec if name else Spec())
    return "model-knowledge.white-box" in stated


def _tuning(recruiter: Recruiter, adversary: Adversary, fast: bool | str, images: int) -> str:
    if isinstance(fast, str) and fast != "auto":
        return fast
    return recruiter.tuning_for(adversary, images) if fast else "none"
