"""Each verb and each extra once, from the command line.

CI also runs this file on the lowest versions that pyproject.toml allows (.ci/lowest), so it
imports nothing from the dev extra but pytest.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from knowledge_base import pdf_of, run, run_json
from PIL import Image
from safetensors.torch import save_file

from advgen.cli import app

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before `importorskip` starts the runtime

SPEC = "imperceptibility: {lp: {norm: linf, eps: 0.5}}"
# Class 1 if the mean pixel is above a half. The images are grey at 0.1, 0.3, 0.7 and 0.9.
NETWORK = """
import torch

def build():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    network.input_shape = (3, 8, 8)
    return network
"""
WEIGHTS = {
    "1.weight": torch.tensor([[-0.1], [0.1]]).repeat(1, 192),
    "1.bias": torch.tensor([9.6, -9.6]),
}
OWN_MODEL = ["--model", "network.py:build", "--weights", "weights.safetensors", "--data", "images"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    Path("network.py").write_text(NETWORK)
    save_file(WEIGHTS, "weights.safetensors")
    for level in 0.1, 0.3, 0.7, 0.9:
        folder = Path("images", str(round(level)))
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (round(255 * level),) * 3).save(folder / f"{level}.png")


def evaluate(*arguments, out="run"):
    results = run_json("evaluate", *arguments, "--out", out)
    assert "</html>" in Path(out, "report.html").read_text(encoding="utf-8")
    return results["clean_accuracy"], results["robust_accuracy"]


@pytest.mark.parametrize("verb", [command.callback.__name__ for command in app.registered_commands])
def test_help(verb):
    assert verb in run("--help").stdout
    assert "Usage" in run(verb, "--help").stdout
    assert "No such option" in run(verb, "--no-such-flag", code=2).output


def test_verbs_that_need_no_model():
    assert run_json("check", SPEC)["valid"]
    assert "pgd" in run("attacks").stdout
    assert "def attack(" in run("generate", SPEC, "--explain").stdout
    assert run_json("query", SPEC)["published"]
    assert run_json("query", "--sparql", "SELECT ?y { attack:pgd ag:year ?y }")["rows"] == [[2017]]
    assert json.loads(run("query", "--export", "json-ld").stdout)["@graph"]
    assert run_json("query", "--schema")["properties"]["scope"]
    assert run_json("classify", "Square Attack")["options"]["scope"] == ["individual"]
    assert "PGD" in Path(run_json("explore")["page"]).read_text(encoding="utf-8")


def test_evaluate_and_compare():
    spec = SPEC.replace("0.5", "0.3")
    assert evaluate(spec, *OWN_MODEL, "--png") == (1, 0.5)
    evaluate(spec, *OWN_MODEL, out="again")
    assert run_json("compare", "run", "again")["verdict"] == "no clear difference"


def test_universal_perturbation_and_apply():
    evaluate(f"{SPEC}\nscope: universal\nparameters: {{steps: 5}}", *OWN_MODEL, "--fit", "images")
    assert len(run_json("apply", "run", "images", "--out", "perturbed")["files"]) == 4


def assert_is_evaluated(*model):
    data = ["--data", "images", "--unlabelled", "--size", "32"]
    clean, _ = evaluate(SPEC, *model, *data, "--attack", "fgsm", "--no-fast")
    assert clean == 1


def test_timm():
    timm = pytest.importorskip("timm")
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), "timm.pth")
    assert_is_evaluated("--model", "timm:test_resnet", "--weights", "timm.pth")


def test_torchvision():
    models = pytest.importorskip("torchvision.models")
    torch.save(models.squeezenet1_1(num_classes=2).state_dict(), "small.pth")
    assert_is_evaluated("--model", "torchvision:squeezenet1_1", "--weights", "small.pth")


def test_hugging_face():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    hf.ViTForImageClassification(hf.ViTConfig(**sizes, intermediate_size=8)).save_pretrained("vit")
    hf.ViTImageProcessor(size=32).save_pretrained("vit")
    assert_is_evaluated("--model", "hf:vit")


def test_onnx():
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        linear (float[N, 3, 8, 8] x) => (float[N, 2] y) {
            flat = Flatten(x)
            y = Gemm<transB = 1>(flat, weight, bias)
        }""")
    for name, values in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.numpy(), name[2:]))
    onnx.save(model, "model.onnx")
    assert evaluate(SPEC, "--model", "model.onnx", "--data", "images") == (1, 0)


def test_pdf():
    pytest.importorskip("pypdf")
    abstract = "We propose a universal adversarial attack that fools image classifiers."
    Path("paper.pdf").write_bytes(pdf_of(["Abstract", abstract]))
    assert run_json("classify", "paper.pdf")["options"]["scope"] == ["universal"]
