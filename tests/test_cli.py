"""The command line."""

import json
import subprocess
import sys

import numpy
import pytest
import torch
from oracles import linear, robust
from PIL import Image
from typer.testing import CliRunner

import advgen
from advgen.cli import app

SPEC = "imperceptibility: {lp: {norm: linf, eps: 3/255}}"


def victim():
    return linear()[0]


def advgen_(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x, _ = linear(count=24)
    x = (x * 255).round().byte()
    y = model(x / 255).argmax(1)
    numpy.savez("data.npz", x=x.numpy(), y=y.numpy())
    for number, (image, label) in enumerate(zip(x, y.tolist(), strict=True)):
        (tmp_path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(f"photos/{label}/{number}.png")
    return model, x / 255, y


@pytest.mark.parametrize("verb", ["check", "generate"])
def test_verbs_without_a_model_never_import_torch(verb):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "advgen", verb, "attack: metzen-dynamic"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rdflib" in imported
    assert not {"torch", "numpy"} & imported


@pytest.mark.parametrize(
    ("spec", "code"),
    [("scope: universal", 0), ("input-constraint: [digital, physical]", 1), ("missing.yaml", 2)],
)
def test_check_exits_with_its_verdict(spec, code):
    result = advgen_("check", spec, "--json")
    assert result.exit_code == code
    assert json.loads(result.stdout)["valid"] == (code == 0)


def test_generate_prints_only_source_and_never_overwrites_other_files(tmp_path):
    assert advgen_("generate", "PGD").stdout == advgen.generate("pgd")
    file = tmp_path / "attack.py"
    assert [advgen_("generate", name, "-o", file).exit_code for name in ("pgd", "bim")] == [0, 0]
    file.write_text("mine")
    assert advgen_("generate", "pgd", "-o", file).exit_code == 2
    assert file.read_text() == "mine"


def test_generate_explains_itself():
    answer = json.loads(advgen_("generate", "scope: universal", "--explain", "--json").stdout)
    assert answer["filled"]["model-knowledge"] == "white-box"
    assert {each["chosen"] for each in answer["decisions"]} == {True, False}
    assert len(answer["plans"]) > 1


@pytest.mark.parametrize("data", ["data.npz", "photos"])
def test_evaluate_writes_a_run_that_can_be_repeated(images, tmp_path, data):
    model, x, y = images
    result = advgen_("evaluate", SPEC, "--model", "test_cli:victim", "--data", data, "--json")
    answer = json.loads(result.stdout)
    assert answer["clean_accuracy"] == 1
    assert answer["robust_accuracy"] == pytest.approx(
        robust(model, x, y, "linf", 3 / 255).float().mean().item()
    )
    run = tmp_path / answer["folder"]
    assert json.loads((run / "results.json").read_text())["format"] == 1
    assert Image.open(run / "before_after.png").width > 100
    stored, fresh = (run / "attack.py").read_text(), advgen.generate(run / "spec.yaml")
    code = [each[each.index("\nimport ") : each.rindex("\n#")] for each in (stored, fresh)]
    assert code[0] == code[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "nowhere:make", "--data", "data.npz"], "nowhere"),
        (["--model", "test_cli:victim", "--data", "missing.npz"], "missing.npz"),
        (["--model", "test_cli:victim", "--data", "data.npz", "--attack", "pdg"], "mean pgd"),
        (["--model", "test_cli:victim", "--data", "data.npz", "--out", "photos"], "overwritten"),
        (["--model", "test_cli:victim", "--data", "data.npz", "--device", "abacus"], "abacus"),
    ],
)
def test_unusable_input_gets_a_message(images, arguments, cause):
    result = advgen_("evaluate", SPEC, *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_demo_removes_pedestrians_and_says_that_it_is_synthetic(tmp_path):
    with torch.random.fork_rng([]):
        result = advgen_("demo", "--out", tmp_path)
    answer = json.loads((tmp_path / "results.json").read_text())
    assert "synthetic" in result.stdout
    assert answer["clean_miou"] > 0.9
    assert answer["hidden"] > 0.7
    assert answer["kept"] > 0.85
