"""The verbs that run a model."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from advgen.cli.common import AsJson, ExtensionFiles, SpecArgument, refusing_bad_input

RunFolder = Annotated[
    Path | None, typer.Option("--out", "-o", help="The run folder. Default: a new one in runs/.")
]
Device = Annotated[str | None, typer.Option(help="Default: the GPU, if there is one.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]


def evaluate(
    spec: SpecArgument,
    model: Annotated[str, typer.Option(help="package.module:factory, or timm:NAME.")],
    data: Annotated[Path, typer.Option(help="An image folder, or a .npz file with x and y.")],
    attack: Annotated[
        list[str] | None, typer.Option(help="A preset; may be repeated. Default: the strongest.")
    ] = None,
    fit: Annotated[
        Path | None, typer.Option(help="The images to fit a shared perturbation on.")
    ] = None,
    surrogate: Annotated[
        list[str] | None, typer.Option(help="A stand-in for the victim; may be repeated.")
    ] = None,
    detector: Annotated[
        list[str] | None,
        typer.Option(help="package.module:factory of a detector to evade; may be repeated."),
    ] = None,
    out: RunFolder = None,
    device: Device = None,
    seed: Seed = 0,
    extensions: ExtensionFiles = None,
    as_json: AsJson = False,
) -> None:
    """Generate an attack, run it on a model, and verify the result."""
    from advgen.synthesizer.plan import read_spec

    with refusing_bad_input(as_json):
        stated = read_spec(spec, extensions or ())  # before the seconds that torch takes to load

        from advgen.cli.reporting import progress_bar, report
        from advgen.detectors import load_detector
        from advgen.evaluation import evaluate as evaluation
        from advgen.evaluation.files import load_data
        from advgen.evaluation.models import load_model

        folder, device = _run_folder(out, "run"), _chosen(device)
        network = load_model(model, device)
        about = getattr(network, "input_shape", None), getattr(network, "class_names", None)
        with progress_bar() as progress:
            result = evaluation.evaluate(
                stated,
                network,
                load_data(data, *about),
                attack=attack or None,
                fit=fit and load_data(fit, *about),
                surrogate=[load_model(each, device) for each in surrogate or ()],
                seed=seed,
                detectors=[load_detector(each, network, device) for each in detector or ()],
                extensions=extensions or (),
                progress=progress,
            )
        report(result, result.save(folder), as_json)


def demo(
    out: RunFolder = None, device: Device = None, seed: Seed = 0, as_json: AsJson = False
) -> None:
    """Train a small segmenter on synthetic street scenes, then make its pedestrians vanish."""
    with refusing_bad_input(as_json):
        from advgen.cli.reporting import progress_bar, report, show_examples
        from advgen.demo.story import run_demo

        folder = _run_folder(out, "demo")
        with progress_bar() as progress:
            result = run_demo(_chosen(device), seed, progress)
        if not as_json:
            show_examples(result)
        report(result, result.save(folder), as_json)


def _run_folder(given: Path | None, stem: str) -> Path:
    from advgen.evaluation.run_folder import require_unused

    numbered = (Path("runs") / f"{stem}-{number}" for number in itertools.count(1))
    folder = given or next(each for each in numbered if not each.exists())
    require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)  # so that a folder we cannot write to fails now
    return folder


def _chosen(device: str | None) -> str:
    import torch

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device}: {error}") from error
    return device
