"""Generate an attack, run it, and report only what independent code has confirmed."""

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from advgen.evaluation.attacks import threat_model
from advgen.evaluation.attacks.attack import NameOrCallable
from advgen.evaluation.attacks.builder import AttackBuilder
from advgen.evaluation.attacks.sanity import SanityChecks
from advgen.evaluation.attacks.sweep import Sweep, bounds_of
from advgen.evaluation.errors import InputError
from advgen.evaluation.inputs import Images, Models, as_list, whole_number
from advgen.evaluation.loading.normalising import Statistic
from advgen.evaluation.progress import Progress
from advgen.evaluation.report.png import require_storable, write_png
from advgen.evaluation.report.writer import write_files
from advgen.evaluation.result import Evaluation
from advgen.evaluation.runs import provenance, resume
from advgen.evaluation.runs.distributed import ProcessGroup
from advgen.evaluation.runs.folder import PARTS
from advgen.evaluation.runs.runner import Runner
from advgen.evaluation.runs.store import FolderStore, Store
from advgen.evaluation.tasks.registry import tasks
from advgen.evaluation.verify.detectors import answers_of, require_threshold
from advgen.evaluation.verify.observer import Observer
from advgen.evaluation.verify.probes import probe
from advgen.evaluation.verify.state import frozen
from advgen.evaluation.verify.transforms import region_of
from advgen.ontology.document import Source
from advgen.ontology.spec import Spec
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import read_spec

LARGEST_SEED = 2**62
BEHAVIOUR_IMAGES = 8


def evaluate(
    spec: Source | Spec,
    model: Any,
    x: Any,
    y: Any = None,
    attack: NameOrCallable | Sequence[NameOrCallable] | None = None,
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
    started, progress = time.perf_counter(), progress or Progress()
    stated = read_spec(spec, extensions)
    images = Images.read(x, y, tags, fit, model, class_names, mean, std)
    models = Models.adapt(model, surrogate, detectors, mean, std, progress)
    group = ProcessGroup.of(distributed)
    folder = Path(out) if out is not None and group.is_first else None
    run = _Run(images, models, _requested(attack), seed, shard_size, group, folder, progress)

    with frozen(run.seed, *models.networks), resume.claimed(folder) if folder else nullcontext():
        run.plan(stated, extensions, sweep, png)
        run.record(command, fast, is_resumable=out is not None or distributed)
        result = run.attack(allow_chance)
        result.seconds = time.perf_counter() - started
        if folder:
            progress.stage("Writing", None)
            if png:
                write_png(result, folder / "png")
            write_files(result, folder)
    return result


def _requested(attack: Any) -> list[Any]:
    """None stands for the default."""
    requested = [None] if attack is None else as_list(attack)
    if not requested:
        raise InputError("the list of attacks is empty")
    for each in requested:
        if isinstance(each, str):
            read_spec({"attack": each})
        elif each is not None and not callable(each):
            raise InputError(f"an attack is a preset's name or a callable, not {each!r}")
    return requested


@dataclass
class _Run:
    """The steps of `evaluate`, in their order."""

    images: Images
    models: Models
    requested: list[Any]
    seed: int
    given_shard_size: int | None
    group: ProcessGroup
    folder: Path | None
    progress: Progress

    def __post_init__(self) -> None:
        self.seed = whole_number("the seed", self.seed, 0, LARGEST_SEED)
        size = (
            self.images.data.shard_size()
            if self.given_shard_size is None
            else self.given_shard_size
        )
        self.shard_size = whole_number("the shard size", size, 1, 2**31)

    def plan(self, stated: Spec, extensions: Extensions, sweep: Sweep, png: bool) -> None:
        """Probe the models, and build the attacks. What cannot work fails here."""
        images, models, victim = self.images, self.models, self.models.victim
        stated = threat_model.with_detectors(stated, models.detectors)
        if models.surrogates:
            stated = threat_model.with_surrogate_basis(stated, self.requested)
        probed = partial(probe, images=images.sample, survey=images.survey)
        traits = probed(victim, is_white_box=threat_model.is_white_box(stated, self.requested))
        surrogates = {each: probed(each, is_white_box=True) for each in models.surrogates}
        images.check_class_count(traits.classes)
        for detector in models.detectors:
            require_threshold(detector, victim, images.survey())
        stated = threat_model.with_task(stated, traits.task, images.class_names)
        self.stated = threat_model.with_target(stated, victim, images.fit or images.data)

        builder = AttackBuilder(victim, traits, images.sample, surrogates, extensions)
        builder.detectors, builder.is_distributed = models.detectors, self.group.size > 1
        filled, attacks = builder.build(self.stated, self.requested)
        task = tasks()[traits.task](filled, traits.classes, images.class_names)
        task.validate(len(images.data))
        region_of(filled, *images.sample.shape[2:])
        if png:
            require_storable(filled, images.sample.shape[1])
        self.bounds = bounds_of(sweep, filled, attacks)
        self.observer = Observer(filled, task, victim, models.detectors, traits.is_random)
        is_chosen = any(self.requested) or bool(stated.attack or stated.blocks or stated.parameters)
        self.sanity = SanityChecks(self.observer, builder, attacks, is_chosen)

    def record(self, command: Sequence[str] | None, fast: bool | str, is_resumable: bool) -> None:
        """Note all that the result depends on, and take up an unfinished run if it had the same."""
        device = self.models.victim.placed(self.images.sample).device
        setup = provenance.describe(self.requested, self.shard_size, device, command)
        setup["is_default"] = not self.sanity.is_chosen
        manifest = setup | (self._identity(setup, fast) if is_resumable else {})
        if is_resumable and (
            changes := provenance.changed_inputs(manifest, self.group.from_first(manifest))
        ):
            raise InputError(f"the processes have different inputs: {changes}")
        earlier = self.folder and resume.resumed(self.folder, manifest)
        tunings = earlier["tunings"] if earlier else self.group.is_first and self._tunings(fast)
        tunings = self.group.from_first(tunings)
        self.attacks = list(map(self.sanity.builder.tuned, self.sanity.attacks, tunings))
        manifest["tunings"] = [each.tuning for each in self.attacks]
        if self.folder and not earlier:
            resume.begin(self.folder, manifest)
        self.setup = {name: value for name, value in manifest.items() if name != "behaviour"}

    def _identity(self, setup: dict[str, Any], fast: bool | str) -> dict[str, Any]:
        self.progress.stage("Reading", None)
        images, models, builder = self.images, self.models, self.sanity.builder
        names = images.class_names and list(images.class_names)
        settings = [self.seed, fast, self.shard_size, self.bounds, setup["attacks"], names]
        inputs = provenance.digests(
            self.observer.spec,
            self.sanity.attacks,
            models.networks,
            images.data,
            images.fit,
            settings,
        )
        # Labels tell less than scores do, so they take more images.
        shown = images.survey()[: BEHAVIOUR_IMAGES if builder.traits.has_scores else None]
        calls = {
            "model": (
                partial(models.victim.in_batches, work=models.victim.read),
                builder.traits.is_random,
            )
        }
        for number, (each, traits) in enumerate(builder.surrogates.items(), 1):
            calls[f"surrogate {number}"] = (
                partial(each.in_batches, work=each.read),
                traits.is_random,
            )
        for number, each in enumerate(models.detectors, 1):
            calls[f"attack detector {number}"] = partial(answers_of, each, models.victim), True
        behaviour = {
            name: provenance.behaviour_of(call, shown, is_random)
            for name, (call, is_random) in calls.items()
        }
        return {"inputs": inputs, "behaviour": behaviour}

    def _tunings(self, fast: bool | str) -> list[str]:
        builder, attacks = self.sanity.builder, self.sanity.attacks
        if not fast or (isinstance(fast, str) and fast != "auto"):
            return [str(fast or "none")] * len(attacks)
        count = len(self.images.fit or self.images.data)
        return [builder.tuning_for(each, count, self.observer.task.is_graded) for each in attacks]

    def attack(self, allow_chance: bool) -> Evaluation:
        data, fit, observer = self.images.data, self.images.fit, self.observer
        is_in_memory = isinstance(data.x, Tensor)
        if self.folder:
            store: Store = FolderStore(self.folder / PARTS)
        else:
            store = Store() if is_in_memory or len(data) <= self.shard_size else FolderStore()
        notes = [*data.notes, *(fit.notes if fit else ())]
        notes += threat_model.caveats(observer.spec, data.y is not None) + observer.task.caveats()
        checks = [*self.sanity.builder.traits.checks, *self.sanity.builder.checks]
        result = Evaluation(
            self.stated,
            observer,
            self.seed,
            self.attacks,
            data,
            store,
            checks,
            notes,
            self.setup,
            self.bounds,
        )
        # Labels that were read from files may have been misread, where tensors are the user's own.
        stops_at_chance = not allow_chance and (data.names is not None or not is_in_memory)
        Runner(result, self.sanity, self.group, self.progress, stops_at_chance).run(
            fit, self.shard_size
        )
        result.total_passes += observer.victim.counter.passes
        return result
