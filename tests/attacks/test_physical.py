"""The simulated camera, patches and detectors."""

import json

import numpy
import pytest
import torch
from oracles import DEVICES, Counter, Wrapped, linear, lp, pixelwise, robust, seeded
from PIL import Image
from typer.testing import CliRunner

import advgen
from advgen.cli import app
from advgen.detectors import FeatureSqueezing
from advgen.evaluation.verify.camera import View
from advgen.synthesizer.filling import DEFAULT_CAMERA
from advgen.synthesizer.plan import best_plan

STILL = dict.fromkeys(DEFAULT_CAMERA, 0)


def smooth(count):
    """A linear classifier of coarse features, which a camera does not scramble."""
    core, x, _ = linear(classes=4, shape=(3, 2, 2), count=count)
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), core)
    core[1].weight.data *= 20
    core[1].bias.data = -0.5 * core[1].weight.data.sum(1)
    x = torch.nn.functional.interpolate(0.4 + 0.2 * x, 12, mode="bilinear")
    return model, x, model(x).argmax(1)


def test_a_camera_without_effects_gives_the_digital_answer():
    model, x, y = linear(classes=2, count=32)
    spec = lp("linf", 0.02, input_constraint={"physical": STILL}, passes=120)
    result = advgen.evaluate(spec, model, x, y)
    assert result.clean_accuracy == 1
    assert result.robust_accuracy == robust(model, x, y, "linf", 0.02).float().mean()


@pytest.mark.parametrize("effect", [*DEFAULT_CAMERA, "placement"])
def test_the_attack_and_the_score_draw_from_the_same_views(effect):
    model, x, y = smooth(1)
    x = seeded(1, lambda: torch.rand_like(x)).expand(400, -1, -1, -1)
    limits = {"physical": STILL | {effect: 2 * DEFAULT_CAMERA.get(effect, 0)}}
    if effect == "placement":
        limits = {"physical": STILL, "spatial": {"area": 0.2}}
    spec = {"input-constraint": limits, "attack": "fgsm", "parameters": {"views": 1}}
    seen = []
    spy = Wrapped(model, lambda model, images: (seen.append(images.detach()), model(images))[1])
    advgen.load(spec).attack(
        spy, x, y.expand(400), eps=0, **{"printability": 0} if "spatial" in limits else {}
    )
    scored = seeded(0, lambda: View(best_plan(spec).spec, x).attacked(x))
    ours, theirs = (float((each - x).abs().mean()) for each in (seen[0], scored))
    assert ours > 0.001
    assert ours == pytest.approx(theirs, rel=0.12)


@pytest.mark.parametrize("device", DEVICES)
def test_a_patch_works_on_unseen_images_and_views_and_is_exported(device, tmp_path):
    model, x, y = (each.to(device) for each in smooth(48))
    limits = {"physical": {}, "spatial": {"area": 0.3}}
    spec = {"attack": "adversarial-patch", "input-constraint": limits, "passes": 100}
    result = advgen.evaluate(spec, model, x[:24], y[:24], fit=(x[24:], y[24:]))
    assert result.metrics["views_met"] > (y[:24] == 0).float().mean() + 0.3
    folder = result.save(tmp_path / "run")
    patch = numpy.array(Image.open(folder / "patch.png"))
    printed = torch.from_numpy(patch[..., :3]).permute(2, 0, 1) / 255
    assert torch.allclose(result.adversarial[:, :, 3:9, 3:9].cpu(), printed, atol=1e-6)
    assert json.loads((folder / "results.json").read_text())["simulated"]
    assert any("simulation" in note for note in result.notes)


def test_the_terms_for_printing_take_effect():
    model, x, y = smooth(4)

    def patch(**terms):
        limits = {"physical": terms, "spatial": {"boxes": [2, 2, 6, 6]}}
        attack = advgen.load({"attack": "rp2", "input-constraint": limits}).attack
        return attack(model, x, y, steps=40, views=1).adversarial[:, :, 2:8, 2:8]

    inked = patch(palette=[[0.25, 0.25, 0.25], [0.75, 0.75, 0.75]], printability=1000)
    assert ((inked - 0.5).abs() - 0.25).abs().mean() < 0.02
    assert patch(smoothness=100).diff().abs().mean() < patch(smoothness=0).diff().abs().mean() / 2


def test_a_blind_search_survives_fresh_views_within_its_queries():
    model, x, y = smooth(8)
    knowledge = {"query-limited": {"queries": 200}}
    spec = lp("linf", 0.15, input_constraint="physical", model_knowledge=knowledge)
    assert advgen.evaluate(spec, model, x, y, attack="square").robust_accuracy < 0.3
    counter = Counter(model)
    result = advgen.load(spec | {"attack": "square"}).attack(model, x, y)
    assert result.queries.sum() == counter.forward <= 200 * len(x)


def test_labels_move_with_the_camera():
    model, x, y = pixelwise(shape=(3, 48, 64), count=2)
    spec = lp("linf", 0, input_constraint={"physical": STILL | {"translation": 0.2}}, passes=9)
    result = advgen.evaluate(spec, model, x, y)
    assert result.robust_accuracy == result.clean_accuracy > 0.95


@pytest.mark.parametrize("kind", ["smooth", "boolean", "numpy"])
def test_a_detector_of_large_changes_leaves_the_smaller_ball(kind):
    model, x, y = linear(classes=2, count=24)

    def alarm(images):
        nearest = (images[:, None] - x).abs().mean((2, 3, 4)).amin(1)
        return nearest - 0.021

    detector = {
        "smooth": alarm,
        "boolean": lambda images: alarm(images) > 0,
        "numpy": lambda images: alarm(torch.from_numpy(images.numpy())).numpy() > 0,
    }[kind]
    spec = lp("linf", 0.05, parameters={"steps": 10})
    result = advgen.evaluate(spec, model, x, y, detectors=[detector])
    assert not (alarm(result.adversarial)[result.success] > 0).any()
    assert (result.success | robust(model, x, y, "linf", 0.02)).all()
    assert 0 < result.robust_accuracy == pytest.approx(1 - result.success_rate)


@pytest.mark.parametrize("build", [linear, pixelwise])
def test_a_detected_image_is_no_success(build):
    model, x, y = build(count=4)
    silent, loud = (lambda images, n=n: images.new_full((len(images),), n) for n in (0, torch.nan))
    result = advgen.evaluate(lp("linf", 0.5, passes=9), model, x, y, detectors=[silent, loud])
    assert result.robust_accuracy == result.metrics["false_alarm"] == 1
    assert not result.success.any()


def test_missing_and_malformed_detectors_are_named():
    model, x, y = linear(count=4)
    spec = {"imperceptibility": "detector"}
    with pytest.raises(ValueError, match="detectors="):
        advgen.evaluate(spec, model, x, y)
    with pytest.raises(ValueError, match="detectors="):
        advgen.load(spec).attack(model, x, y)
    with pytest.raises(ValueError, match="one number for each image"):
        advgen.evaluate(spec, model, x, y, detectors=[model])


def test_feature_squeezing_is_calibrated_on_clean_images():
    model, x, _ = linear(count=100)
    assert (FeatureSqueezing(model).calibrate(x, 0.1)(x) > 0).sum() == 10


def victim():
    return linear()[0]


def test_a_detector_on_the_command_line(tmp_path):
    _, x, y = linear(count=4)
    numpy.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    command = ["evaluate", "fgsm", "--model", f"{__name__}:victim", "--json", "--device", "cpu"]
    command += ["--data", str(tmp_path / "data.npz"), "--out", str(tmp_path / "run")]
    done = CliRunner().invoke(app, [*command, "--detector", "advgen.detectors:FeatureSqueezing"])
    assert "detector" in json.loads(done.stdout)["spec"]["imperceptibility"]
