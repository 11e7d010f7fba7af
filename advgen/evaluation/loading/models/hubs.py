"""Models of timm, torchvision and Hugging Face, each with its own preprocessing and classes."""

import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from torch import Tensor, nn

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.classes import imagenet_names
from advgen.evaluation.loading.common import require, some
from advgen.evaluation.loading.models.weights import State, aligned, load_weights, require_fit
from advgen.evaluation.loading.normalising import Normalised

HF_TASKS = {
    "ForImageClassification": "AutoModelForImageClassification",
    "ForSemanticSegmentation": "AutoModelForSemanticSegmentation",
}


def from_timm(name: str, state: State | None) -> Normalised:
    timm = require("timm", "timm", "A timm model")
    if state is None:
        network = timm.create_model(name, pretrained=True)
    else:
        network = _with_weights(lambda **head: timm.create_model(name, **head), state)[0]
    config = timm.data.resolve_model_data_config(network)
    mode = "L" if config["input_size"][0] == 1 else "RGB"
    model = _around(network, timm.data.create_transform(**config), mode)
    names = network.pretrained_cfg.get("label_names")
    if isinstance(names, list) and len(names) == network.num_classes:
        model.class_names = names
    elif subset := timm.data.infer_imagenet_subset(network):
        model.class_names = imagenet_names(subset)
    return model


def from_torchvision(name: str, state: State | None) -> Normalised:
    models = require("torchvision.models", "torchvision", "A torchvision model")
    name, _, version = name.lower().partition(".")
    is_segmenter = name in models.list_models(models.segmentation)
    if not is_segmenter and name not in models.list_models(models):
        raise InputError(f"torchvision has no classifier or segmenter called {name!r}.")
    versions = models.get_model_weights(name).__members__
    published = versions.get(version.upper() or "DEFAULT")
    if published is None:
        raise InputError(f"{name} has the weights {', '.join(versions)}, not {version!r}.")
    has_own_classes = False
    if state is None:
        # torchvision would unpickle its download without limits.
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            network = models.get_model(name, weights=published)
    else:
        has_aux, options = any("aux" in key.lower() for key in state), dict[str, Any]()
        if is_segmenter:
            options = {"weights_backbone": None, "aux_loss": has_aux}
        elif name in ("googlenet", "inception_v3"):  # as they are built for the published weights
            options = {"transform_input": True, "aux_logits": has_aux, "init_weights": False}
        network, has_own_classes = _with_weights(
            lambda **head: models.get_model(name, **options, **head), state
        )
    model = _around(network, published.transforms())
    model.class_names = None if has_own_classes else published.meta["categories"]
    return model


def from_hugging_face(name: str, state: State | None) -> Normalised:
    transformers = require("transformers", "hf", "A Hugging Face model")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = (config.architectures or [config.model_type])[0]
    loader = next((loader for task, loader in HF_TASKS.items() if task in kind), None)
    if loader is None:
        raise InputError(f"hf:{name} is a {kind}, not an image classifier or a semantic segmenter.")
    # Half precision widens exactly, and would otherwise round the perturbation and its gradient.
    loading = {"dtype": torch.float32, "weights_only": True, "output_loading_info": True}
    auto = getattr(transformers, loader)
    if state is None:
        network, report = auto.from_pretrained(name, trust_remote_code=False, **loading)
        if missing := sorted(report["missing_keys"]):  # transformers makes them up
            raise InputError(f"hf:{name} has no weights for {some(missing)}.")
    else:
        network = _hugging_face_with_weights(auto, config, state, loading)
    config = network.config
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    model = _around(network, lambda image: processor(image, return_tensors="pt").pixel_values[0])
    names = [config.id2label.get(index, f"LABEL_{index}") for index in range(config.num_labels)]
    is_named = len(names) > 1 and not all(each.startswith("LABEL_") for each in names)
    model.class_names = names if is_named else None
    model.num_classes = config.num_labels
    # Older files call the setting `reduce_labels`.
    if any(getattr(processor, key, False) for key in ("do_reduce_labels", "reduce_labels")):
        model.mask_ids = "from-one"
    return model


def _hugging_face_with_weights(
    auto: Any, config: Any, state: State, loading: dict[str, Any]
) -> Any:
    """The keys in files differ from those in memory, and only transformers can translate them."""
    with torch.device("meta"):
        outline = auto.from_config(config, trust_remote_code=False)
    state = aligned(state, outline)
    if classes := _other_class_count(state, outline):
        config.num_labels = classes
    network, report = type(outline).from_pretrained(
        None, config=config, state_dict=state, **loading
    )
    # A classifier's file may keep the pooler of pretraining, which has no part in the result.
    unexpected = [key for key in report["unexpected_keys"] if ".pooler." not in key]
    require_fit(sorted(report["missing_keys"]), sorted(unexpected))
    return network


def _other_class_count(state: State, network: nn.Module) -> int | None:
    """The size of the last layer in the weights, if fine-tuning changed it."""
    own = network.state_dict()
    sizes = [len(state[key]) for key in own if key in state and state[key].shape != own[key].shape]
    return sizes[-1] if sizes else None


def _with_weights(build: Callable[..., nn.Module], state: State) -> tuple[nn.Module, bool]:
    """The network, and whether it was fine-tuned to another number of classes."""
    network = build()
    given = aligned(state, network)
    if classes := _other_class_count(given, network):
        network = build(num_classes=classes)
    # Fine-tuning often replaces the main head alone. The auxiliary one has no part in the result.
    for name in "aux_classifier", "AuxLogits", "aux1", "aux2":
        if getattr(network, name, None) is not None:
            setattr(network, name, None)
            given = {key: value for key, value in given.items() if not key.startswith(f"{name}.")}
    load_weights(network, given)
    return network, bool(classes)


def _around(
    network: nn.Module, pipeline: Callable[[Image.Image], Tensor], mode: str = "RGB"
) -> Normalised:
    """Split a library's pipeline: resizing comes before the attack, normalising after it.

    Libraries spell their scaling, offsets and channel order in many ways, so these are read off
    what the pipeline makes of plain colours.
    """

    def centre(colour: str) -> Tensor:
        output = pipeline(Image.new(mode, (64, 64), colour)).double().cpu()
        return output[:, output.shape[1] // 2, output.shape[2] // 2]

    black, white = centre("black"), centre("white")
    std = 1 / (white - black)
    bgr = bool(((centre("red") - black) * std).argmax() == 2)
    order = [2, 1, 0] if bgr else [*range(len(std))]
    model = Normalised(network, (-black * std)[order], std[order], bgr=bgr)
    mean, std = model.mean.cpu(), model.std.cpu()

    def preprocess(image: Image.Image) -> Tensor:
        pixels = pipeline(image).cpu()[order] * std + mean
        return torch.round(pixels.clamp(0, 1) * 255) / 255

    square, wide = (preprocess(Image.new(mode, size)).shape for size in ((64, 64), (96, 48)))
    model.preprocess, model.input_shape = preprocess, tuple(square) if square == wide else None
    return model.eval()
