"""Every way of naming a model gives the network that was saved, or a message with the cause."""

import argparse
import os
import sys

import numpy
import pytest
import torch
from oracles import linear, lp, robust, seeded
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import advgen
from advgen.evaluation.errors import InputError
from advgen.evaluation.files import load_data
from advgen.evaluation.loading.fingerprints import model_fingerprint
from advgen.evaluation.models import load_model, normalised

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before `importorskip` starts the runtime

MODEL, X, Y = linear(count=7)
STATE = linear(seed=1)[0].state_dict()
SOURCE = """
from torch import nn
def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 10))
def needy(width):
    pass
def forgetful():
    build()
"""


@pytest.fixture
def factory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my net.py").write_text(SOURCE)
    return f"{tmp_path / 'my net.py'}:build"


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photos").mkdir()
    image = Image.fromarray(numpy.random.default_rng(0).integers(256, size=(50, 70, 3), dtype="u1"))
    image.save(tmp_path / "photos/a.png")
    return image


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


def scores(model, tmp_path):
    with torch.no_grad():
        return model(load_data(tmp_path / "photos", model=model).x[:])


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        prefixed("module."),
        {"model": prefixed("_orig_mod.module."), "ema": MODEL.state_dict(), "epoch": 3},
        {"state_dict": prefixed("net."), "args": argparse.Namespace(), "best": numpy.float64(1)},
        {"anything": STATE, "optimizer": {"state": {0: {"step": torch.ones(())}}, "groups": []}}
        | {"model_state_dict": STATE},
    ],
)
def test_checkpoints_as_people_save_them(tmp_path, factory, content):
    torch.save(content, tmp_path / "a.pth")
    model = load_model(factory, weights=tmp_path / "a.pth")
    assert torch.equal(model[1].weight, STATE["1.weight"])


def test_safetensors_with_mean_and_std(tmp_path, factory):
    save_file(MODEL.state_dict(), tmp_path / "a.safetensors")
    model = load_model(factory, weights=tmp_path / "a.safetensors", mean="0.5", std="1/4, 1/4, .25")
    assert torch.allclose(model(X), MODEL((X - 0.5) * 4))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"1.weight": STATE["1.weight"]}, "lack 1.bias"),
        (STATE | {"2.bias": torch.ones(1)}, "has no 2.bias"),
        (linear(classes=3)[0].state_dict(), "size mismatch"),
        ({"student": STATE, "teacher": STATE}, "student, teacher"),
        (MODEL, "--allow-code"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(tmp_path, factory, content, cause):
    torch.save(content, tmp_path / "a.pth")
    with pytest.raises(InputError, match=cause):
        load_model(factory, weights=tmp_path / "a.pth")


def test_nothing_is_unpickled_unless_allowed(tmp_path, factory):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": STATE, "extra": Trap()}, tmp_path / "a.pth")
    with pytest.raises(InputError, match="can run code"):
        load_model(factory, weights=tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()
    load_model(factory, weights=tmp_path / "a.pth", allow_code=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("resnet", {}, "A model is"),
        ("best.pth", {}, "--weights"),
        ("absent.py:build", {}, "no file"),
        ("absent_package:build", {}, "absent_package"),
        ("{}:needy", {}, "width"),
        ("{}:forgetful", {}, "NoneType"),
        ("{}:build", {"weights": __file__}, "damaged, or no"),
        ("{}:build", {"mean": 0.5}, "both"),
        ("{}:build", {"mean": "124,116,104", "std": "58"}, "divide both by 255"),
        ("{}:build", {"mean": "grey", "std": "1"}, "a number"),
    ],
)
def test_bad_names_and_options(factory, name, options, cause):
    with pytest.raises(InputError, match=cause):
        load_model(name.format(factory.removesuffix(":build")), **options)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("timm:a", "timm", "timm"),
        ("torchvision:a", "torchvision.models", "torchvision"),
        ("hf:a/b", "transformers", "hf"),
        ("a.onnx", "onnxruntime", "onnx"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.onnx").touch()
    with pytest.raises(InputError, match=rf"advgen\[{extra}\]"):
        load_model(name)


def test_a_fine_tuned_timm_model(tmp_path, photo):
    timm = pytest.importorskip("timm")
    network = seeded(0, lambda: timm.create_model("test_resnet", num_classes=3)).eval()
    torch.save(network.state_dict(), tmp_path / "a.pth")
    model = load_model("timm:test_resnet", weights=tmp_path / "a.pth")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert torch.allclose(scores(model, tmp_path), network(transform(photo)[None]), atol=1e-5)
    assert model.class_names is None


def test_published_torchvision_weights_are_not_unpickled(tmp_path, monkeypatch, photo):
    models = pytest.importorskip("torchvision.models")
    published, network = models.SqueezeNet1_1_Weights.DEFAULT, models.squeezenet1_1().eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / published.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(network.state_dict(), cached)
    model = load_model("torchvision:squeezenet1_1")
    expected = network(published.transforms()(photo)[None])
    assert torch.allclose(scores(model, tmp_path), expected, atol=1e-5)
    assert (model.class_names[1], model.input_shape) == ("goldfish", (3, 224, 224))
    torch.save(MODEL, cached)
    with pytest.raises(InputError, match="Weights only"):
        load_model("torchvision:squeezenet1_1")


def test_a_fine_tuned_torchvision_segmenter(tmp_path, photo):
    models = pytest.importorskip("torchvision.models")
    name = "lraspp_mobilenet_v3_large"
    network = models.get_model(name, weights_backbone=None, num_classes=4)
    torch.save(network.state_dict(), tmp_path / "a.pth")
    model = load_model(f"torchvision:{name}", weights=tmp_path / "a.pth")
    assert model_fingerprint(model.network) == model_fingerprint(network)
    assert load_data(tmp_path / "photos", model=model).x[0].shape == (3, 520, 728)
    assert model(torch.rand(1, 3, 32, 32))["out"].shape == (1, 4, 32, 32)


def test_hugging_face_models_get_their_own_preprocessing(tmp_path, photo):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    config = hf.ViTConfig(**sizes, intermediate_size=8, id2label={0: "cat", 1: "dog"})
    network = seeded(0, lambda: hf.ViTForImageClassification(config)).eval()
    network.save_pretrained(tmp_path / "vit")
    for processor in (
        hf.ViTImageProcessor(size=32, image_mean=[0.1, 0.5, 0.7], image_std=[0.2, 0.3, 0.4]),
        hf.MobileViTImageProcessor(size=40, crop_size=32),  # BGR, and not normalised
    ):
        processor.save_pretrained(tmp_path / "vit")
        model = load_model(f"hf:{tmp_path / 'vit'}")
        expected = network(**processor(photo, return_tensors="pt")).logits
        assert torch.allclose(scores(model, tmp_path).logits, expected, atol=1e-6)
    assert model.class_names == ["cat", "dog"]
    network.vit.save_pretrained(tmp_path / "vit")
    with pytest.raises(InputError, match="ViTModel, not an image classifier"):
        load_model(f"hf:{tmp_path / 'vit'}")


def test_a_hugging_face_segmenter_on_images_and_masks(tmp_path, photo):
    hf = pytest.importorskip("transformers")
    small = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = hf.SegformerConfig(**small, decoder_hidden_size=8, num_labels=3)
    config.initializer_range = 1.0  # or the scores hardly depend on the image
    seeded(0, lambda: hf.SegformerForSemanticSegmentation(config)).save_pretrained(tmp_path / "net")
    hf.SegformerImageProcessor(size=32).save_pretrained(tmp_path / "net")
    (tmp_path / "masks").mkdir()
    photo.convert("L").point(lambda value: value % 3).save(tmp_path / "masks/a.png")
    model = load_model(f"hf:{tmp_path / 'net'}")
    data = load_data(tmp_path / "photos", model=model, masks=tmp_path / "masks")
    result = advgen.evaluate(lp("linf", 0.1), model, data, attack="fgsm", allow_chance=True)
    assert result.adversarial.shape == (1, 3, 32, 32) and model.class_names is None
    assert result.robust_accuracy < result.clean_accuracy


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_an_exported_program_takes_any_batch_and_has_gradients(tmp_path, is_dynamic):
    shapes = [{0: torch.export.Dim("batch", min=3, max=5)}] if is_dynamic else None
    file = tmp_path / "a.pt2"
    torch.export.save(torch.export.export(MODEL, (X[:3].clone(),), dynamic_shapes=shapes), file)
    with pytest.raises(InputError, match="--allow-code"):
        load_model(str(file))
    model = load_model(str(file), allow_code=True).eval()
    assert model.input_shape == (3, 8, 8)
    for count in 1, 7:
        assert torch.allclose(model(X[:count]), MODEL(X[:count]), atol=1e-6)
    result = advgen.evaluate(lp("linf", 0.01), model, X, Y)
    assert result.success.tolist() == (~robust(MODEL, X, Y, "linf", 0.01)).tolist()


def test_a_program_in_training_mode_is_refused(tmp_path):
    torch.export.save(torch.export.export(nn.BatchNorm2d(3), (X,)), tmp_path / "a.pt2")
    with pytest.raises(InputError, match="training mode"):
        load_model(str(tmp_path / "a.pt2"), allow_code=True)


def save_onnx(file, model, shape):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    order = [0, 3, 1, 2] if shape[3] == 3 else [0, 1, 2, 3]
    built = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        linear (float{shape} x) => (float[{shape[0]}, 10] y) {{
            planes = Transpose<perm = {order}>(x)
            flat = Flatten(planes)
            y = Gemm<transB = 1>(flat, weight, bias)
        }}""".replace("'", ""))  # fmt: skip
    for name, values in model[1].state_dict().items():
        built.graph.initializer.append(onnx.numpy_helper.from_array(values.numpy(), name))
    file.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(built, file, save_as_external_data=True, location="a.data", size_threshold=0)
    return load_model(str(file))


@pytest.mark.parametrize("shape", [[2, 3, 8, 8], ["N", 3, 8, 8], [1, 8, 8, 3]])
def test_onnx_takes_any_batch_and_either_layout(tmp_path, shape):
    model = save_onnx(tmp_path / "a.onnx", MODEL, shape)
    assert model.input_shape == (3, 8, 8) and torch.allclose(model(X), MODEL(X), atol=1e-5)
    before = model_fingerprint(model)
    assert before != model_fingerprint(save_onnx(tmp_path / "a.onnx", linear(seed=1)[0], shape))


def test_onnx_with_a_fixed_batch_and_separate_weights_gives_gradients(tmp_path):
    model = save_onnx(tmp_path / "a.onnx", MODEL, [4, 3, 8, 8])
    result = advgen.evaluate(lp("linf", 0.1), model, X, Y, attack="fgsm")
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)
    assert result.attacks == ["fgsm"]


def test_a_fingerprint_follows_weights_and_normalisation(factory):
    def closed_over(model):
        return lambda images: model(images)

    def variants():
        one, other = linear(count=1)[0], linear(count=1, seed=1)[0]
        plain = [one, other, closed_over(one), closed_over(other), other.forward]
        wrapped = [normalised(each, 0.5, std) for each in plain for std in (0.5, 0.25)]
        return [
            *plain,
            *wrapped,
            linear(count=1)[0].bfloat16(),
            load_model(factory).append(nn.ReLU()),
        ]

    prints = [*map(model_fingerprint, variants())]
    assert len(set(prints)) == len(prints) and prints == [*map(model_fingerprint, variants())]
