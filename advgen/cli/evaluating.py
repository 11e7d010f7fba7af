"""The verbs that run a model."""

import itertools
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from advgen.cli import gate
from advgen.cli.common import (
    AsJson,
    ExtensionFiles,
    SpecArgument,
    refusing_bad_input,
)

MODEL, DATA, ATTACK, RUN = "Model", "Data", "Attack", "Run"
RUNS = Path("runs")


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


RunFolder = Annotated[
    Path | None, _option(RUN, "The run folder. Default: a new one in runs/.", "--out", "-o")
]
Device = Annotated[str | None, _option(RUN, "Default: the GPU, if there is one.")]
Seed = Annotated[int, _option(RUN, "The same seed gives the same result.", min=0, max=2**32)]
Text = str | None
Texts = list[str] | None
File = Path | None


def evaluate(
    spec: SpecArgument,
    model: Annotated[
        str,
        _option(
            MODEL, "timm:NAME, torchvision:NAME, hf:NAME, FILE.py:factory, FILE.onnx, FILE.pt2."
        ),
    ],
    data: Annotated[Path, _option(DATA, "A folder of images, a CSV file beside them, or a .npz.")],
    weights: Annotated[File, _option(MODEL, "A safetensors file or a state dict.")] = None,
    mean: Annotated[
        Text, _option(MODEL, "What the network expects subtracted: 0.5,0.4,0.4.")
    ] = None,
    std: Annotated[Text, _option(MODEL, "And what it expects the result divided by.")] = None,
    class_names: Annotated[Text, _option(MODEL, "Its classes in order: cat,dog or a file.")] = None,
    allow_code: Annotated[
        bool, _option(MODEL, "Load files that can run code.", "--allow-code")
    ] = False,
    size: Annotated[Text, _option(DATA, "224, or HEIGHTxWIDTH. Default: the model's.")] = None,
    labels: Annotated[File, _option(DATA, "A table of file names and labels.")] = None,
    masks: Annotated[File, _option(DATA, "A folder of label maps, named like the images.")] = None,
    palette: Annotated[File, _option(DATA, "For colour masks: cityscapes, voc, a file.")] = None,
    mask_ids: Annotated[Text, _option(DATA, "plain, cityscapes, binary or from-one.")] = None,
    unlabelled: Annotated[
        bool, _option(DATA, "Take the model's predictions as labels.", "--unlabelled")
    ] = False,
    allow_chance: Annotated[
        bool, _option(DATA, "Go on even if clean accuracy is at chance.", "--allow-chance")
    ] = False,
    fit: Annotated[File, _option(DATA, "The images to fit a shared perturbation on.")] = None,
    fit_labels: Annotated[File, _option(DATA, "As --labels, for --fit.")] = None,
    fit_masks: Annotated[File, _option(DATA, "As --masks, for --fit.")] = None,
    attack: Annotated[
        Texts, _option(ATTACK, "A preset; repeatable. Default: the strongest.")
    ] = None,
    sweep: Annotated[Text, _option(ATTACK, "Smaller bounds too: 8 steps, or 1/255,2/255.")] = None,
    surrogate: Annotated[Texts, _option(ATTACK, "A stand-in for the victim; repeatable.")] = None,
    surrogate_weights: Annotated[Texts, _option(ATTACK, "One file for each surrogate.")] = None,
    detector: Annotated[Texts, _option(ATTACK, "A detector to evade; repeatable.")] = None,
    detector_weights: Annotated[Texts, _option(ATTACK, "One file for each detector.")] = None,
    extensions: ExtensionFiles = None,
    out: RunFolder = None,
    fail_under: Annotated[
        Text, _option(RUN, "Exit with 1 if the model withstands less of the goal: 0.4 or 40%.")
    ] = None,
    png: Annotated[bool, _option(RUN, "Also store the images as checked PNGs.", "--png")] = False,
    fast: Annotated[bool, _option(RUN, "Search on a tuned copy of the model.")] = True,
    tuning: Annotated[Text, _option(RUN, "That copy's tuning, as a report records it.")] = None,
    shard_size: Annotated[int | None, _option(RUN, "Images stored at a time.", min=1)] = None,
    device: Device = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Generate an attack, run it on a model, and verify the result."""
    command = _command(locals())
    from advgen.synthesizer.plan import read_spec

    with refusing_bad_input(as_json):
        # Both before the seconds that torch takes to load.
        stated, least = read_spec(spec, extensions or ()), gate.read_share(fail_under)

        from advgen.cli.reporting import progress_bar, report
        from advgen.evaluation import evaluate as evaluation
        from advgen.evaluation.files import load_data
        from advgen.evaluation.models import load_model
        from advgen.evaluation.team import under_torchrun

        folder, device = _run_folder(out, "run", command), _chosen(device)
        statistics: dict[str, Any] = {"mean": mean, "std": std}
        network = load_model(model, device, weights=weights, allow_code=allow_code, **statistics)
        reading: dict[str, Any] = {"model": network, "class_names": class_names, "shape": size}
        reading |= statistics
        coding: dict[str, Any] = {"palette": palette, "mask_ids": mask_ids}
        images = load_data(
            data, labels=labels, masks=masks, unlabelled=unlabelled, **coding, **reading
        )
        reading |= {"shape": size or images.x[0].shape} | (coding if fit_masks or not masks else {})
        fitting = fit and load_data(fit, labels=fit_labels, masks=fit_masks, **reading)
        surrogates = [
            # A hub's model knows its own normalisation; any other is taken to share the victim's.
            load_model(name, device, weights=file, allow_code=allow_code, usual=(mean, std))
            for name, file in _with_weights("surrogate", surrogate, surrogate_weights)
        ]
        detectors = [
            load_model(name, device, weights=file, allow_code=allow_code, victim=network)
            for name, file in _with_weights("detector", detector, detector_weights)
        ]
        with under_torchrun() as team, progress_bar(team.is_first) as progress:
            result = evaluation.evaluate(
                stated,
                network,
                images,
                attack=attack or None,
                fit=fitting,
                surrogate=surrogates,
                seed=seed,
                fast=tuning or fast,
                detectors=detectors,
                class_names=images.class_names,
                sweep=sweep,
                out=folder,
                png=png,
                shard_size=shard_size,
                distributed=team.size > 1,
                allow_chance=allow_chance,
                extensions=extensions or (),
                progress=progress,
                command=command,
            )
        if not team.is_first:
            return
        report(result, folder, as_json)
    if least is not None:
        gate.enforce(result, least)


def demo(
    out: RunFolder = None, device: Device = None, seed: Seed = 0, as_json: AsJson = False
) -> None:
    """Train a small segmenter on synthetic street scenes, then make its pedestrians vanish."""
    with refusing_bad_input(as_json):
        from advgen.cli.reporting import progress_bar, report, show_examples
        from advgen.demo.story import run_demo
        from advgen.evaluation.run_folder import require_unused

        folder = _run_folder(out, "demo", None)
        require_unused(folder)
        with progress_bar() as progress:
            result = run_demo(_chosen(device), seed, progress)
        if not as_json:
            show_examples(result)
        report(result, result.save(folder), as_json)


def _command(arguments: dict[str, Any]) -> list[str]:
    """The command line in one spelling, by which an unfinished run is recognised."""
    words = ["advgen", "evaluate", arguments.pop("spec")]
    flags = {"extensions": "extension", "as_json": "json"}
    arguments["no_fast"] = not arguments.pop("fast")
    for name, value in arguments.items():
        flag = "--" + flags.get(name, name).replace("_", "-")
        for each in value if isinstance(value, list) else [value] * bool(value):
            words += [flag] if each is True else [flag, str(each)]
    return words


def _with_weights(kind: str, names: Texts, files: Texts) -> list[tuple[str, str | None]]:
    if files and len(files) != len(names or ()):
        raise ValueError(f"give one --{kind}-weights for each --{kind}, in the same order")
    return list(zip(names or (), files or itertools.repeat(None), strict=False))


def _run_folder(given: Path | None, stem: str, command: list[str] | None) -> Path:
    """The one that was asked for; else that of the same command, if unfinished; else a new one."""
    from advgen.evaluation.resuming import require_free, unfinished

    begun = (
        each
        for each in sorted(RUNS.glob(f"{stem}-*"))
        if (manifest := unfinished(each)) and manifest.get("command") == command
    )
    numbered = (RUNS / f"{stem}-{number}" for number in itertools.count(1))
    folder = given or next(begun, None) or next(each for each in numbered if not each.exists())
    if os.environ.get("RANK", "0") == "0":
        require_free(folder)
        if unfinished(folder):
            print(f"Taking up the unfinished run in {folder}.", file=sys.stderr)
    return folder


def _chosen(device: str | None) -> str:
    import torch

    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    device = device or "cpu"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device}: {error}") from error
    return device
