"""TorchScript, ONNX outputs, Hugging Face weights and half precision give the saved network."""

import numpy
import pytest
import torch
from oracles import linear, lp, robust, seeded
from PIL import Image
from safetensors.torch import load_file, save_file
from test_loading_data import noise, refused, save
from torch import nn

import advgen
from advgen import load_data, load_model
from advgen.evaluation.data import as_data
from advgen.evaluation.loading.fingerprints import model_fingerprint
from advgen.evaluation.models import normalised

MODEL, X, Y = linear(count=7)
SAVERS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, X[:2]),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model.eval())),
}
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
FAMILIES = {
    "ViTForImageClassification": SMALL | {"image_size": 32},
    "BeitForImageClassification": SMALL | {"image_size": 32},
    "Dinov2ForImageClassification": SMALL | {"image_size": 32, "patch_size": 16},
    "SwinForImageClassification": {"embed_dim": 8, "depths": [1], "num_heads": [1]},
    "ResNetForImageClassification": STAGES,
    "SegformerForSemanticSegmentation": STAGES
    | {"num_attention_heads": [1] * 4, "decoder_hidden_size": 8},
}

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.mark.parametrize("kind", SAVERS)
def test_torchscript_is_read_if_it_is_trusted(tmp_path, kind):
    file, other = tmp_path / "a.pt", tmp_path / "b.torchscript"
    SAVERS[kind](MODEL).save(file)
    SAVERS[kind](linear(seed=1)[0]).save(other)
    refused("TorchScript.*--allow-code", load_model, file)
    refused("TorchScript.*--allow-code", load_model, "torch.nn:Identity", weights=file)
    model = load_model(file, allow_code=True)
    assert model_fingerprint(model) != model_fingerprint(load_model(other, allow_code=True))
    result = advgen.evaluate(lp("linf", 0.01), model, X, Y)
    assert result.success.tolist() == (~robust(MODEL, X, Y, "linf", 0.01)).tolist()


def test_torchscript_in_training_mode(tmp_path):
    torch.jit.trace(nn.BatchNorm2d(3), X).save(tmp_path / "a.pt")
    refused("training mode", load_model, tmp_path / "a.pt", allow_code=True)
    torch.jit.script(nn.BatchNorm2d(3)).save(tmp_path / "a.pt")
    assert torch.allclose(load_model(tmp_path / "a.pt", allow_code=True)(X), X, atol=1e-4)


def test_a_pickled_module_and_one_of_several_sets_of_weights(tmp_path):
    file = tmp_path / "a.pt"
    torch.save(MODEL, file)
    refused("--allow-code", load_model, file)
    assert torch.equal(load_model(file, allow_code=True)(X), MODEL(X))
    states = [nn.BatchNorm1d(2).state_dict() | {"bias": torch.full((2,), n)} for n in (1.0, 2.0)]
    torch.save({"model": states[0], "ema": states[1]}, file)
    assert load_model("torch.nn:LazyBatchNorm1d", weights=f"{file}:ema").bias.tolist() == [2, 2]


def test_an_onnx_graph_with_several_outputs_needs_one_named(tmp_path):
    onnx = pytest.importorskip("onnx")
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        two (float[N, 3, 8, 8] x) => (float[N, 192] features, float[N, 192] scores) {
            features = Flatten(x)
            scores = Neg(features)
        }""")
    onnx.save(graph, file := tmp_path / "a.onnx")
    for name in file, f"{file}:other":
        refused("features, scores.*onnx:scores", load_model, name)
    features, scores = (load_model(f"{file}:{name}") for name in ("features", "scores"))
    assert torch.equal(scores(X), -X.flatten(1))
    assert model_fingerprint(features) != model_fingerprint(scores)


def published(folder, kind, seed=0, classes=3, dtype=torch.float32, **processing):
    hf = pytest.importorskip("transformers")
    architecture = getattr(hf, kind)
    config = architecture.config_class(**FAMILIES[kind], num_labels=classes)
    network = seeded(seed, lambda: architecture(config)).eval().to(dtype)
    network.save_pretrained(folder)
    hf.SegformerImageProcessor(size=32, **processing).save_pretrained(folder)
    return network


@pytest.mark.parametrize("kind", FAMILIES)
def test_hugging_face_weights_under_the_keys_of_files_or_of_memory(tmp_path, kind):
    published(tmp_path / "base", kind)
    tuned = published(tmp_path / "tuned", kind, seed=1, classes=5).state_dict()
    name, own = f"hf:{tmp_path / 'base'}", tmp_path / "tuned/model.safetensors"
    torch.save({f"module.{key}": value for key, value in tuned.items()}, tmp_path / "a.pth")
    for weights in own, tmp_path / "a.pth":
        loaded = load_model(name, weights=weights).network.state_dict()
        assert loaded.keys() == tuned.keys()
        assert all(torch.equal(loaded[key], tuned[key]) for key in tuned)


def test_hugging_face_weights_must_be_complete(tmp_path):
    published(tmp_path, "ViTForImageClassification")
    state, file = load_file(tmp_path / "model.safetensors"), tmp_path / "other.safetensors"
    save_file(state | {"extra.bias": torch.ones(1)}, file)
    refused("has no extra.bias", load_model, f"hf:{tmp_path}", weights=file)
    del state["classifier.bias"]
    save_file(state, file)
    refused("lack classifier.bias", load_model, f"hf:{tmp_path}", weights=file)


@pytest.mark.parametrize("key", ["do_reduce_labels", "reduce_labels"])
def test_a_segmenter_that_reduces_labels(tmp_path, key):
    published(tmp_path / "net", "SegformerForSemanticSegmentation", do_reduce_labels=True)
    settings = tmp_path / "net/preprocessor_config.json"
    settings.write_text(settings.read_text().replace("do_reduce_labels", key))
    model = load_model(f"hf:{tmp_path / 'net'}", mean=0.5, std=0.5)
    image, mask = noise(32, 32, 3), noise(32, 32, high=4)
    save(tmp_path / "val/images/a.png", image)
    save(tmp_path / "val/masks/a.png", mask)
    pairs = [(Image.fromarray(image), Image.fromarray(mask))]
    for data in load_data(tmp_path / "val", model=model), as_data(pairs, model=model):
        assert (data.y[0] + 1).tolist() == mask.tolist()
    assert load_data(tmp_path / "val", model=model, mask_ids="plain").y[0].tolist() == mask.tolist()
    numpy.savez(tmp_path / "a.npz", x=image[None], y=mask[None])
    refused("--mask-ids", load_data, tmp_path / "a.npz", model=model)


def test_a_bfloat16_checkpoint_is_widened(tmp_path):
    saved = published(tmp_path, "ViTForImageClassification", dtype=torch.bfloat16)
    for weights in None, tmp_path / "model.safetensors":
        classifier = load_model(f"hf:{tmp_path}", weights=weights).network.classifier
        assert classifier.weight.dtype == torch.float32
        assert torch.equal(classifier.weight, saved.classifier.weight.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pixels_are_normalised_before_they_are_rounded(dtype):
    network, seen = linear()[0].to(dtype), []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    model = normalised(network, 0.5, 0.25)
    expected = ((X - 0.5) / 0.25).to(dtype)
    model(X)
    assert torch.equal(seen.pop(), expected)
    found = advgen.load("fgsm").attack(model, X, Y, eps=1 / 255)
    assert any(torch.equal(each, expected) for each in seen)
    assert (found.adversarial - X).abs().max() == pytest.approx(1 / 255, rel=1e-4)
