"""The verbs that run a model."""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from advgen.cli import gate
from advgen.cli.common import (
    AsJson,
    ExtensionFiles,
    SpecArgument,
    refusing_bad_input,
)

if TYPE_CHECKING:
    from advgen.evaluation.result import Evaluation
    from advgen.ontology.spec import Spec

MODEL, DATA, ATTACK, RUN = "Model", "Data", "Attack", "Run"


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
            MODEL,
            "timm:NAME, torchvision:NAME, hf:NAME, FILE.py:factory, or an ONNX, torch.export or"
            " TorchScript file.",
        ),
    ],
    data: Annotated[Path, _option(DATA, "A folder of images, a CSV file beside them, or a .npz.")],
    weights: Annotated[File, _option(MODEL, "A safetensors file or a state dict.")] = None,
    mean: Annotated[
        Text, _option(MODEL, "The mean that the network expects subtracted, as in 0.5,0.4,0.4.")
    ] = None,
    std: Annotated[Text, _option(MODEL, "The std by which it expects the result divided.")] = None,
    class_names: Annotated[
        Text, _option(MODEL, "The model's classes in order: cat,dog or a file.")
    ] = None,
    allow_code: Annotated[
        bool, _option(MODEL, "Load files that can run code.", "--allow-code")
    ] = False,
    size: Annotated[Text, _option(DATA, "224, or HEIGHTxWIDTH. Default: the model's.")] = None,
    labels: Annotated[File, _option(DATA, "A table of file names and labels.")] = None,
    label_key: Annotated[Text, _option(DATA, "The column or array that holds the labels.")] = None,
    class_order: Annotated[
        Text, _option(DATA, "For numbered class folders: numeric, or sorted as in ImageFolder.")
    ] = None,
    bit_depth: Annotated[
        int | None, _option(DATA, "The bits that 16-bit images use, such as 12.")
    ] = None,
    layout: Annotated[Text, _option(DATA, "The axes of a .npz file: NCHW or NHWC.")] = None,
    masks: Annotated[File, _option(DATA, "A folder of label maps, named like the images.")] = None,
    palette: Annotated[File, _option(DATA, "For colour masks: cityscapes, voc, a file.")] = None,
    mask_ids: Annotated[
        Text, _option(DATA, "How masks number classes: plain, cityscapes, binary or from-one.")
    ] = None,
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
    flags = SimpleNamespace(**locals())
    from advgen.synthesizer.plan import read_spec

    with refusing_bad_input(as_json):
        # Both are checked before the seconds that torch takes to load.
        stated, least = read_spec(spec, extensions or ()), gate.read_share(fail_under)
        result = _run_and_report(stated, flags)
    if result is not None and least is not None:
        gate.enforce(result, least)


def _run_and_report(stated: "Spec", flags: SimpleNamespace) -> "Evaluation | None":
    """Under torchrun, only the first process reports and returns the result."""
    from advgen.cli.inputs import load_inputs
    from advgen.cli.placement import chosen_device, run_folder
    from advgen.cli.reporting import progress_bar, report
    from advgen.evaluation import evaluate as evaluation
    from advgen.evaluation.runs.distributed import under_torchrun

    command = _command(flags)
    folder = run_folder(flags.out, "run", command)
    inputs = load_inputs(flags, chosen_device(flags.device))
    with under_torchrun() as team, progress_bar(team.is_first) as progress:
        result = evaluation.evaluate(
            stated,
            inputs.model,
            inputs.data,
            attack=flags.attack or None,
            fit=inputs.fit,
            surrogate=inputs.surrogates,
            seed=flags.seed,
            fast=flags.tuning or flags.fast,
            detectors=inputs.detectors,
            # An order that was only assumed must not pass for the model's own.
            class_names=None if inputs.data.has_own_order else inputs.data.class_names,
            sweep=flags.sweep,
            out=folder,
            png=flags.png,
            shard_size=flags.shard_size,
            distributed=team.size > 1,
            allow_chance=flags.allow_chance,
            extensions=flags.extensions or (),
            progress=progress,
            command=command,
        )
    if not team.is_first:
        return None
    report(result, folder, flags.as_json)
    return result


def demo(
    out: RunFolder = None, device: Device = None, seed: Seed = 0, as_json: AsJson = False
) -> None:
    """Train a small segmenter on synthetic street scenes, then make its pedestrians vanish."""
    with refusing_bad_input(as_json):
        from advgen.cli.placement import chosen_device, run_folder
        from advgen.cli.reporting import progress_bar, report, show_examples
        from advgen.demo.story import run_demo
        from advgen.evaluation.runs.folder import require_unused

        folder = run_folder(out, "demo", None)
        require_unused(folder)
        with progress_bar() as progress:
            result = run_demo(chosen_device(device), seed, progress)
        if not as_json:
            show_examples(result)
        report(result, result.save(folder), as_json)


def _command(flags: SimpleNamespace) -> list[str]:
    """The command line in one spelling, by which an unfinished run is recognised."""
    arguments = dict(vars(flags))
    words = ["advgen", "evaluate", arguments.pop("spec")]
    spellings = {"extensions": "extension", "as_json": "json"}
    arguments["no_fast"] = not arguments.pop("fast")
    for name, value in arguments.items():
        flag = "--" + spellings.get(name, name).replace("_", "-")
        for each in value if isinstance(value, list) else [value] * bool(value):
            words += [flag] if each is True else [flag, str(each)]
    return words
