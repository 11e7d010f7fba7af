"""Attacks that see only scores, against closed forms and hooks."""

import copy

import pytest
import torch
from oracles import DEVICES, Counter, Wrapped, linear, lp, pixelwise, robust, seeded, size

import advgen
from advgen.synthesizer.plan import best_plan
from advgen.templates.blocks.core.cosines import CosineBasis

EPS = {"linf": 0.012, "l2": 0.15, "l1": 1.2, "l0": 2}
BOTH = ["victim-model", "surrogate-model"]
SEARCHES = ["square", "random-search", "genattack", "simba", "nes", "spsa", "zoo", "linear-probe"]
GUIDED = ["linear-probe-prior", "transfer-search", "p-rgf"]


def scores(norm, eps, queries=None, unit="value", **more):
    knowledge = {"query-limited": {"queries": queries}} if queries else "output-transparent"
    spec = lp(norm, eps, model_knowledge=knowledge, **more)
    spec["imperceptibility"]["lp"] |= {"unit": unit} if norm == "l0" else {}
    return spec


def run(spec, model, x, y=None, **parameters):
    return advgen.load(spec).attack(model, x, y, **parameters)


def relative_of(model, noise=0.5):
    other = copy.deepcopy(model)
    weight = other[1].weight.data
    weight += noise * weight.std() * seeded(1, lambda: torch.randn_like(weight))
    return other


def test_the_waves_are_orthonormal_and_add_up():
    image = seeded(0, lambda: torch.rand(2, 4, 3, 5))
    basis = CosineBasis(image)
    waves = basis.waves(torch.arange(60)).flatten(1)
    torch.testing.assert_close(waves @ waves.T, torch.eye(60))
    torch.testing.assert_close(basis.analyse(image), image.flatten(1) @ waves.T)
    torch.testing.assert_close(basis.compose(basis.analyse(image)), image)


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (scores("linf", 0.03), "linear-probe"),
        (scores("l2", "min", 500), "linear-probe-min"),
        (scores("l2", "min", 500, model_basis=BOTH), "linear-probe-min"),
        (scores("linf", 0.03, model_basis=BOTH), "linear-probe-prior"),
        (scores("linf", 0.03, model_basis=BOTH, scope="universal"), "transfer-search"),
        (scores("linf", 0.03, task="segmentation"), "square"),
        (scores("linf", 0.03, optimization="evolution-sampling"), "square"),
        (scores("linf", 0.03, optimization="first-order"), "linear-probe-only"),
        (scores("l0", 3), "sparse-rs"),
    ],
)
def test_defaults(spec, name):
    plan = best_plan(spec)
    assert plan.name == name
    assert any("surrogate" in each.values for each in plan.choices()) == plan.provides("prior")


@pytest.mark.parametrize("eps", [0.5, "min"])
@pytest.mark.parametrize("basis", ["victim-model", BOTH])
def test_white_box_defaults_use_gradients(eps, basis):
    assert best_plan(lp("l2", eps, model_basis=basis)).provides("gradient-of-loss")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_the_default_reaches_the_closed_form(norm, device):
    model, x, y = linear()
    exact = robust(model, x, y, norm, EPS[norm])
    result = run(scores(norm, EPS[norm], 300), model.to(device), x, y)
    assert torch.equal(result.success, ~exact)
    assert torch.equal(model.cpu()(result.adversarial).argmax(1) == y, exact)
    assert (size(result.adversarial, x, norm) <= EPS[norm] * 1.0001).all()


def test_dead_gradients_end_in_the_closed_form():
    model, x, y = linear(count=32)

    def opaque(images):
        return model(images).detach().numpy()

    result = advgen.evaluate(lp("linf", EPS["linf"], passes=400), opaque, x, y)
    assert result.robust_accuracy == robust(model, x, y, "linf", EPS["linf"]).float().mean()


def test_probes_get_past_rounding():
    model, x, _ = linear()
    x = (255 * x).round() / 255
    y = model(x).argmax(1)
    rounding = Wrapped(model, lambda model, x: model((255 * x).round() / 255))
    result = run(scores("linf", 3 / 255, 700), rounding, x, y)
    assert result.success.sum() >= (~robust(model, x, y, "linf", 3 / 255)).sum() - 1


@pytest.mark.parametrize(
    ("attack", "norm", "slack"),
    [(None, "l2", 1.02), (None, "linf", 1.02), ("square", "linf", 1.6), ("sparse-rs", "l0", 2)],
)
def test_minimum_norm_within_a_limit(attack, norm, slack):
    model, x, y = linear(classes=10 if attack is None else 2, count=8)
    result = run(scores(norm, "min", 600, attack=attack), model, x, y)
    assert result.success.all()
    for image, found in enumerate(size(result.adversarial, x, norm).tolist()):
        assert robust(model, x[image, None], y[image, None], norm, found / slack - 1e-6)


def test_the_default_reaches_the_targets_that_gradients_reach():
    model, x, y = linear(count=32)
    goal, target = {"specificity": "static-target"}, (y + 1) % 10
    white = run(lp("linf", 0.06, attack="apgd", **goal), model, x, y, target=target)
    ours = run(scores("linf", 0.06, 400, **goal), model, x, y, target=target)
    assert torch.equal(ours.success, model(ours.adversarial).argmax(1) == target)
    assert ours.success.sum() >= white.success.sum() - 1 > 5


@pytest.mark.parametrize(
    ("attack", "norm"),
    [(each, norm) for each in SEARCHES for norm in ("linf", "l2")]
    + [("square", "l1"), ("sparse-rs", "l0"), ("one-pixel", "l0"), ("genattack", "l0")],
)
def test_each_attack_breaks_much_of_what_can_be_broken(attack, norm):
    model, x, y = linear(count=32)
    eps = 1.5 * EPS[norm]
    spec = scores(norm, eps, 400, attack=attack)
    counter = Counter(model)
    result = run(spec, lambda images: model(images).numpy(), x, y)
    assert result.queries.sum() == counter.forward
    assert (size(result.adversarial, x, norm) <= eps * 1.0001).all()
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != y)
    assert result.success.sum() >= 0.5 * (~robust(model, x, y, norm, eps)).sum()


@pytest.mark.parametrize("attack", ["sparse-rs", "one-pixel"])
def test_whole_pixels_are_counted(attack):
    model, x, y = linear(count=16)
    result = run(scores("l0", 2, 100, "pixel", attack=attack), model, x, y)
    changed = result.adversarial != x
    assert changed.any(1).sum((1, 2)).max() == 2 < changed.sum((1, 2, 3)).max()


@pytest.mark.parametrize("attack", [*SEARCHES, *GUIDED, "linear-probe-min", "one-pixel"])
def test_a_limit_is_used_but_never_passed_and_images_stay_in_range(attack):
    model, x, _ = linear(count=3)
    inputs = {"surrogate": relative_of(model)} if attack in GUIDED else {}
    module = advgen.load({"attack": attack, "model-knowledge": "query-limited"})
    seen = []
    watched = Wrapped(model, lambda model, x: (seen.append(x), model(x) * 0 + torch.arange(10))[1])
    for limit in 1, 2, 3, 7, 130:
        seen.clear()
        result = module.attack(watched, x.round(), queries=limit, **inputs)
        images = torch.cat(seen)
        assert result.queries.sum() == len(images)
        assert limit / 2 - 1 <= result.queries.max() <= limit
        assert 0 <= images.min() <= images.max() <= 1


@pytest.mark.parametrize(
    ("estimator", "pairs", "error"),
    [("coordinate", 192, 0.01), ("gaussian", 4000, 0.3), ("sign", 4000, 0.3)],
)
def test_estimates_have_the_direction_and_length_of_the_gradient(
    estimator, pairs, error, monkeypatch
):
    model, x, y = linear(classes=2, count=2)
    blocks = {"optimizer": "adam", "estimator": f"{estimator}-differences", "loss": "margin"}
    module = advgen.load(scores("linf", 0.01, blocks=blocks))
    inner, found = module.central_differences, []
    monkeypatch.setattr(
        module, "central_differences", lambda *given: found.append(inner(*given)) or found[-1]
    )
    module.attack(model, 0.1 + 0.8 * x, y, steps=1, pairs=pairs)
    true = model[1].weight[y] - model[1].weight[1 - y]
    assert (found[0].gradient.flatten(1) - true).norm() < error * true.norm()


@pytest.mark.parametrize(
    ("guided", "plain"), [*zip(GUIDED, ["linear-probe", "square", "nes"], strict=True)]
)
def test_a_related_surrogate_halves_the_queries(guided, plain):
    model, x, y = linear(shape=(3, 16, 16), count=32)
    without = run(scores("linf", 0.006, 200, attack=plain), model, x, y)
    pair = torch.nn.ModuleList([relative_of(model), relative_of(model, 1)])
    counter = Counter(model)
    helped = run(scores("linf", 0.006, 100, attack=guided), model, x, y, surrogate=pair)
    assert helped.queries.sum() == counter.forward
    assert helped.success.sum() > without.success.sum()


def test_a_misleading_surrogate_does_not_stop_the_default():
    model, x, y = linear(count=32)
    spec = scores("linf", EPS["linf"], 300, model_basis=BOTH)
    result = advgen.evaluate(spec, model, x, y, surrogate=linear(seed=5)[0])
    assert result.robust_accuracy == robust(model, x, y, "linf", EPS["linf"]).float().mean()


@pytest.mark.parametrize(
    ("measure", "eps"),
    # At the default 30 degrees the first two draws break every image, which leaves nothing to gain.
    [("ssim", 0.01), ("flow", 0.3), ("rotation-translation", 2), ("colour", 0.06)],
)
def test_random_search_improves_on_its_start_in_any_space(measure, eps):
    model, x, y = linear(count=24)
    bound = {"attention": {"measure": measure, "eps": eps}}
    spec = {"attack": "random-search", "imperceptibility": bound}
    start, searched = (run(spec, model, x, y, steps=steps).success.sum() for steps in (1, 100))
    assert searched > start


@pytest.mark.parametrize("attack", GUIDED)
def test_a_missing_surrogate_is_named(attack):
    with pytest.raises(ValueError, match="pass `surrogate=`"):
        run(attack, *linear(count=2))


@pytest.mark.parametrize("attack", ["square", "random-search", "genattack", "simba", "nes", "zoo"])
@pytest.mark.parametrize("scope", ["individual", "universal"])
def test_segmentation_under_each_scope_beats_noise(attack, scope):
    model, x, y = pixelwise(shape=(3, 4, 4), count=4)
    spec = scores("linf", 0.15, 150, attack=attack, task="segmentation", scope=scope)
    noise = 0.15 * seeded(0, lambda: torch.randn_like(x)).sign()
    attacked, noisy = run(spec, model, x, y).adversarial, (x + noise).clamp(0, 1)
    assert (model(attacked).argmax(1) != y).sum() > (model(noisy).argmax(1) != y).sum()
