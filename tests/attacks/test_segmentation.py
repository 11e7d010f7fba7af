"""Goals, scopes and metrics on label maps."""

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import Wrapped, linear, lp, pixelwise, robust, seeded
from scipy.spatial.distance import jensenshannon

import advgen
from advgen.templates.blocks.losses import jensen_shannon
from advgen.templates.blocks.rows import Rows
from advgen.templates.blocks.tasks.segmentation import nearest_label


@pytest.mark.parametrize("classes", [2, 4, 9])
def test_the_default_is_exact_on_a_linear_segmenter(classes):
    model, x, y = pixelwise(classes)
    result = advgen.evaluate(lp("linf", 0.04), model, x, y)
    exact = robust(model, x, y, "linf", 0.04).float().mean()
    assert result.robust_accuracy == pytest.approx(exact.item(), abs=1e-6)


@pytest.mark.parametrize("attack", ["dag", "segpgd", "cospgd", "sea"])
def test_published_attacks_come_near_it(attack):
    model, x, y = pixelwise()
    exact = robust(model, x, y, "linf", 0.04).float().mean()
    result = advgen.evaluate(lp("linf", 0.04, parameters={"steps": 40}), model, x, y, attack)
    assert exact <= result.robust_accuracy + 1e-6 <= exact + 0.25 * (1 - exact)


def test_jensen_shannon_is_scipys():
    scores = seeded(0, lambda: torch.randn(1, 5, 1, 1))
    ours = jensen_shannon(scores, Rows(labels=torch.tensor([[[2]]]), sign=-torch.ones(1, 1, 1)))
    assert ours.item() == pytest.approx(
        jensenshannon(scores.flatten().softmax(0), numpy.eye(5)[2]) ** 2, rel=1e-4
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 1000))
def test_the_fill_takes_a_nearest_pixel(height, width, seed):
    source = seeded(seed, lambda: torch.rand(height, width) < 0.25)
    places = torch.arange(height * width).view(height, width)
    filled = nearest_label(places, source, ~source)
    if source.any():
        points = torch.ones_like(source).nonzero().float()
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
        taken = distances.gather(1, filled.view(-1, 1))[:, 0]
        assert source.flatten()[filled.flatten()].all()
        assert torch.allclose(taken, distances[:, source.flatten()].amin(1))


def square_scene():
    """The first channel is the background and the second an object, in a model that just reads."""
    x = torch.full((1, 2, 16, 16), 0.5)
    x[:, 1] = 0.48
    x[:, 1, 5:9, 6:10] = 0.52
    return Wrapped(torch.nn.Identity(), lambda model, x: 100 * x), x


@pytest.mark.parametrize(
    ("change", "rows", "columns", "figures"),
    [
        ({"grow": 2}, (3, 11), (4, 12), {"area_ratio": 4, "moved_right": 0}),
        ({"grow": -1}, (6, 8), (7, 9), {"area_ratio": 0.25}),
        ({"shift": [3, -2]}, (8, 12), (4, 8), {"moved_down": 3, "moved_right": -2}),
        ({"shift": 8}, (5, 9), (14, 16), {"area_ratio": 0.5}),
    ],
)
def test_confusing_targets_change_size_and_place(change, rows, columns, figures):
    model, x = square_scene()
    goal = {"confusing-target": {"classes": ["car"], **change}}
    result = advgen.evaluate(
        lp("linf", 0.05, specificity=goal), model, x, class_names=["road", "car"]
    )
    wanted = torch.zeros(16, 16, dtype=torch.long)
    wanted[slice(*rows), slice(*columns)] = 1
    assert torch.equal(model(result.adversarial).argmax(1)[0], wanted)
    assert result.metrics.items() >= ({"edited": 1, "kept": 1} | figures).items()


def test_metrics_are_those_of_one_confusion_matrix_without_void():
    model, x, y = pixelwise()
    y = y.roll(1, 2)
    y[0], y[1, :5], y[2, :, :3] = 255, 7, -1
    spec = lp("linf", 0.03, task={"segmentation": {"void": 7}})
    result = advgen.evaluate(spec, model, x, y, "pgd")
    known, predicted = (y >= 0) & (y < 4), model(result.adversarial).argmax(1)
    matrix = numpy.zeros((4, 4))
    numpy.add.at(matrix, (y[known], predicted[known]), 1)
    iou = (matrix.diagonal() / (matrix.sum(0) + matrix.sum(1) - matrix.diagonal()))[
        matrix.sum(1) > 0
    ]
    assert result.robust_accuracy == pytest.approx(matrix.trace() / matrix.sum())
    assert result.metrics["robust_miou"] == pytest.approx(iou.mean())
    assert torch.equal(result.adversarial[0], x[0])
    assert not result.success[0]


def test_small_scores_are_upsampled():
    core, x, _ = pixelwise(shape=(3, 16, 16))
    model = Wrapped(
        core, lambda core, x: {"out": core(torch.nn.functional.avg_pool2d(x, 4)), "aux": x}
    )
    assert advgen.evaluate(lp("linf", 0.2), model, x).robust_accuracy < 0.3


def test_a_static_target_may_be_the_prediction_for_an_image():
    model, x, y = pixelwise(classes=2)
    spec = lp("linf", 1.0, specificity={"static-target": {"image": 2}})
    assert advgen.evaluate(spec, model, x).metrics["target_agreement"] == 1
    standalone = advgen.load(spec | {"task": "segmentation"}).attack(model, x)
    assert (model(standalone.adversarial).argmax(1) == y[2]).all()


def test_a_penalty_on_the_output_makes_it_smoother():
    model, x, _ = pixelwise()
    x = (x + 0.2 * seeded(0, lambda: torch.randn_like(x))).clamp(0, 1)
    plain = lp("linf", 0.1)
    smooth = {"imperceptibility": plain["imperceptibility"] | {"output": {"plausibility": 5}}}
    edges = [advgen.evaluate(spec, model, x).metrics["boundary_ratio"] for spec in (plain, smooth)]
    assert edges[1] < 0.8 * edges[0]


def test_a_classifier_loses_the_removed_classes_and_keeps_the_rest():
    model, x, y = linear(classes=4)
    result = advgen.evaluate(
        lp("linf", 0.2, specificity={"dynamic-target": {"remove": [0, 2]}}), model, x, y
    )
    predicted, kept = model(result.adversarial).argmax(1), y % 2 == 1
    assert (predicted % 2 == 1).all()
    assert torch.equal(predicted[kept], y[kept])


def test_a_classifiers_class_grows_over_the_images_where_it_is_runner_up():
    model, x, y = linear(classes=4)
    goal = {"confusing-target": {"classes": [1], "grow": 1}}
    result = advgen.evaluate(lp("linf", 0.2, specificity=goal), model, x, y)
    near = model(x).topk(2).indices[:, 1] == 1
    assert near.any()
    assert torch.equal(model(result.adversarial).argmax(1), y.masked_fill(near, 1))
