"""What a run says of itself: intervals, curves, the page, the table, and comparisons."""

import csv
import json
import math
from html.parser import HTMLParser
from pathlib import Path

import numpy
import pytest
import torch
from oracles import Counter, Wrapped, linear, lp, pixelwise, robust, size, with_hidden_weights
from PIL import Image
from typer.testing import CliRunner

import advgen
from advgen.cli import app
from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError

SPEC = lp("linf", 4 / 255)
STORED = Path(__file__).parents[1] / "stored"


def victim():
    return linear()[0]


def broken():
    return Wrapped(victim(), lambda model, x: model(x) if len(x) < 3 else {}["oops"])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        assert not any(name.startswith("on") for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, x, y = linear()
    numpy.savez("data.npz", x=x.numpy(), y=y.numpy())

    def run(spec, *more, model="victim"):
        arguments = [json.dumps(spec), "--model", f"test_report:{model}", "--data", "data.npz"]
        return CliRunner().invoke(app, ["evaluate", *arguments, *more], catch_exceptions=False)

    return run


def test_the_interval_is_wilsons():
    result = advgen.evaluate(SPEC, *linear())
    p, n, z = result.robust_accuracy, 64, 1.959964
    half = z * math.sqrt(p * (1 - p) / n + z**2 / 4 / n**2)
    expected = [(p + z**2 / 2 / n + side * half) / (1 + z**2 / n) for side in (-1, 1)]
    assert result.interval() == pytest.approx(expected)


def test_a_segmenters_interval_counts_images_not_pixels():
    result = advgen.evaluate(SPEC, *pixelwise(count=40), attack="fgsm")
    low, high = result.interval()
    error = result.column("robust_accuracy").std().item() / math.sqrt(40)
    assert low < result.robust_accuracy < high
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.15)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.4)])
def test_a_sweep_gives_the_exact_curve_for_less_than_its_points(norm, eps):
    model, x, y = linear(count=100)
    swept = advgen.evaluate(lp(norm, eps), model, x, y, sweep=8)
    curve = swept.curves["eps"]
    assert curve["eps"] == pytest.approx([eps * step / 8 for step in range(9)])
    exact = [robust(model, x, y, norm, each).float().mean().item() for each in curve["eps"]]
    assert curve["withstood"] == pytest.approx(exact)
    singly = [
        advgen.evaluate(lp(norm, each), model, x, y).total_passes for each in curve["eps"][1:]
    ]
    assert swept.total_passes < 0.6 * sum(singly)


@pytest.mark.parametrize(
    ("spec", "sweep", "cause"),
    [
        (SPEC, "8/255", "from 0 to the spec's eps"),
        (SPEC, 0, "from 1 to 100"),
        (SPEC, "many", "many"),
        (lp("l2", "min"), 4, "whole curve already"),
        (SPEC | {"scope": "universal"}, 4, "one bound"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(spec, sweep, cause):
    with pytest.raises(ValueError, match=cause):
        advgen.evaluate(spec, *linear(), sweep=sweep)


@pytest.mark.parametrize("attack", [None, "pgd", ["fgsm", "race"]])
def test_the_curve_against_passes_falls_from_clean_to_robust(attack):
    model, x, y = linear()
    counter = Counter(model)
    result = advgen.evaluate(SPEC, model, x, y, attack=attack, fast=False)
    curve = result.curves["passes"]
    assert curve["passes"] == sorted(curve["passes"])
    assert curve["withstood"] == sorted(curve["withstood"], reverse=True)
    assert (curve["withstood"][0], curve["withstood"][-1]) == (1, result.robust_accuracy)
    assert curve["passes"][-1] * len(x) == result.passes.sum()
    assert sum(result.broken_by.values()) == result.success.sum()
    assert result.total_passes == counter.forward + counter.backward


def test_hostile_names_stay_text(tmp_path):
    model, x, y = linear(3, count=6)
    classes = ["<script>alert(1)</script>", '=HYPERLINK("x")', '" onerror="alert(1)']
    files = ["@SUM(A1).png", "</pre><iframe>.png", "a,b\n.png", "-2+3.png", "\udcff.png", "é.png"]
    data = Data(x, y, names=files)
    advgen.evaluate(SPEC, model, data, class_names=classes, out=tmp_path)
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "iframe"}
    assert all(each in page.text for each in [classes[y[0]], files[1]])
    with (tmp_path / "images.csv").open(encoding="utf-8-sig", newline="") as table:
        rows = list(csv.DictReader(table))
    expected = ["'@SUM(A1).png", files[1], files[2], "'-2+3.png", "?.png", "é.png"]
    assert [row["name"] for row in rows] == expected
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    assert "alert" not in (tmp_path / "attack.py").read_text()


@pytest.mark.parametrize(
    ("spec", "build"),
    [
        (SPEC, linear),
        (lp("l2", "min", passes=50), linear),
        (SPEC | {"specificity": {"dynamic": {"remove": [1]}}}, pixelwise),
        (lp("linf", 0.1, scope={"contextual": {"classes": [0]}}, passes=20), lambda: linear(2)),
    ],
)
def test_the_page_is_whole_and_needs_nothing_else(tmp_path, spec, build):
    result = advgen.evaluate(spec, *build())
    page = Page(result.save(tmp_path) / "report.html")
    assert page.links and all(link.startswith("data:image/png") for link in page.links)
    for text in f"{result.robust_accuracy:.1%}", "AML.T0043", torch.__version__, result.source:
        assert text in page.text
    assert ("svg" in page.tags) == (result.perturbation is None)


def test_fail_under_is_a_gate(evaluate):
    exact = robust(*linear(), "linf", 4 / 255).float().mean().item()
    codes = [evaluate(SPEC, "--fail-under", each).exit_code for each in (str(exact), "99%", "40")]
    assert codes == [0, 1, 2]
    feeble = SPEC | {"attack": "bim", "parameters": {"steps": 1, "step": 0.01}}
    result = evaluate(feeble, "--fail-under", "0.1")
    assert result.exit_code == 1
    assert "No claim" in result.stdout


def test_an_error_in_the_model_is_named_and_leaves_no_folder(evaluate):
    result = evaluate(SPEC, "--out", "run", model="broken")
    assert result.exit_code == 2
    assert "The model raised KeyError" in result.stderr
    assert not Path("run").exists()


def test_two_runs_are_compared_image_by_image(evaluate):
    model, x, y = linear()
    frail = with_hidden_weights(model, x)
    evaluate(SPEC, "--out", "a")
    advgen.evaluate(SPEC, frail, x, y, out="b")
    lost = int(
        robust(model, x, y, "linf", 4 / 255).sum() - robust(frail, x, y, "linf", 4 / 255).sum()
    )
    found = advgen.compare("a", "b")
    assert (found.better, found.worse, found.p_value) == (0, lost, pytest.approx(2 * 0.5**lost))
    assert not found.differences
    pairs = ("a", "b"), ("b", "a"), ("a", "a"), ("a", "missing")
    assert [CliRunner().invoke(app, ["compare", *pair]).exit_code for pair in pairs] == [1, 0, 0, 2]
    advgen.evaluate(SPEC, *linear(seed=1), out="c")
    assert not advgen.compare("a", "c").is_paired


def test_a_stored_perturbation_is_applied_to_other_images(evaluate):
    evaluate(lp("linf", 8 / 255, scope="universal", passes=20), "--out", "run")
    levels = (linear(seed=1, count=2)[1] * 255).byte()
    numpy.savez("other.npz", x=levels.numpy())
    assert CliRunner().invoke(app, ["apply", "run", "other.npz", "-o", "out"]).exit_code == 0
    files = [numpy.array(Image.open(each)) for each in sorted(Path("out").iterdir())]
    stored = torch.from_numpy(numpy.stack(files)).permute(0, 3, 1, 2) / 255
    exact = advgen.open_run("run").perturbation.apply(levels / 255)
    assert size(stored, exact, "linf").max() <= 0.501 / 255
    assert size(stored, levels / 255, "linf").max() == pytest.approx(8 / 255, abs=1e-6)


def test_runs_of_format_1_still_open():
    model, x, y = linear(count=4)
    single, shared = (advgen.open_run(STORED / name) for name in ("individual", "universal"))
    assert (model(single.adversarial).argmax(1) != y).tolist() == single.results["per_image"][
        "success"
    ]
    assert size(shared.perturbation.apply(x), x, "linf").max() == pytest.approx(0.1)
    assert advgen.check(STORED / "universal/spec.yaml").valid
    assert advgen.compare(single.folder, single.folder).change == 0


def test_a_run_from_the_future_is_refused(tmp_path):
    (tmp_path / "results.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="newer advgen"):
        advgen.open_run(tmp_path)
