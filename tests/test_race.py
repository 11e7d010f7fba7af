"""The default evaluation of a classifier."""

import pytest
import torch
from oracles import Counter, Wrapped, linear, lp, pixelwise, robust

import advgen

EPS = {"linf": 0.012, "l2": 0.15, "l1": 1.2}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("norm", EPS)
def test_the_default_is_exact_on_linear_models(norm, classes, seed):
    model, x, y = linear(classes, seed=seed)
    result = advgen.evaluate(lp(norm, EPS[norm]), model, x, y)
    assert result.to_dict()["attacks"] == ["race"]
    assert torch.equal(~result.success, robust(model, x, y, norm, EPS[norm]))


def test_a_target_between_two_classes_is_exact_too():
    model, x, y = linear(2)
    result = advgen.evaluate(lp("linf", 0.03, specificity={"static": {"target": 1}}), model, x, y)
    assert torch.equal(result.success, (y == 1) | ~robust(model, x, y, "linf", 0.03))


def test_cost_does_not_grow_with_the_number_of_classes():
    costs = []
    for classes in 10, 1000:
        model, x, y = linear(classes, count=24)
        costs.append(advgen.load(lp("linf", 1e-4)).attack(model, x, y).passes.sum())
    assert costs[1] < 1.5 * costs[0]


@pytest.mark.parametrize("passes", [1, 3, 12, 40, 150])
def test_the_pool_is_never_overdrawn(passes):
    model, x, y = linear()
    counter = Counter(model)
    result = advgen.load(lp("l2", 0.15, passes=passes)).attack(model, x, y)
    assert counter.forward + counter.backward == result.passes.sum() <= passes * len(x)
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != y)


def test_each_break_is_credited_to_a_lane():
    model, x, y = linear()
    module = advgen.load(lp("linf", 0.012))
    result = module.attack(model, x, y)
    assert torch.equal(result.lane >= 0, result.success)
    assert {module.LANES[each] for each in result.lane[result.success]} == {"opening", "rival"}
    assert 0 < result.after[result.success].max() <= result.passes.sum()


def test_the_random_search_takes_over_where_gradients_mislead():
    model, x, y = linear(2, count=24)
    decoy = linear(2, seed=1)[0]
    masked = Wrapped(model, lambda model, x: model(x).detach() + decoy(x) - decoy(x).detach())
    module = advgen.load(lp("linf", 0.03))
    result = module.attack(masked, x, y)
    breakable = ~robust(model, x, y, "linf", 0.03)
    assert result.success.sum() >= breakable.sum() - 1 > 5
    assert (result.lane == module.LANES.index("random search")).sum() > breakable.sum() / 2


@pytest.mark.parametrize(
    ("spec", "build"),
    [
        (lp("linf", 1e-4), linear),
        (lp("linf", 1e-3), pixelwise),
        (lp("l2", "min"), linear),
        (lp("linf", 0.01, scope="universal"), linear),
        (lp("l0", 1, model_knowledge="label-only", passes=400), linear),
    ],
)
def test_the_three_levels_serve_any_threat_model(spec, build):
    model, x, y = build(count=4)
    results = [advgen.evaluate(spec, model, x, y, attack=a) for a in ("quick", None, "standard")]
    quick, default, standard = (each.passes.sum() for each in results)
    assert quick <= default == standard
    assert quick < default or results[0].attacks == ["race-quick"] or "passes" in spec
    assert advgen.check(spec | {"task": results[0].spec.chosen("task"), "attack": "thorough"}).valid


def test_units_that_are_dead_near_the_image_are_found():
    """Each pixel counts only beyond a threshold, so near the image there is no gradient to them."""
    x, y = torch.zeros(8, 1, 8, 8), torch.zeros(8, dtype=torch.long)
    weights = torch.zeros(1, 8, 8)
    weights[0, 2] = 10

    def model(images):
        hidden = ((images - 0.5).relu() * weights).sum((1, 2, 3)) - 0.01 * images.sum((1, 2, 3))
        return torch.stack([torch.ones_like(hidden), hidden], 1)

    module = advgen.load(lp("l2", 0.8))
    assert not advgen.load(lp("l2", 0.8, attack="apgd")).attack(model, x, y).success.any()
    result = module.attack(model, x, y)
    assert result.success.sum() > 4
    assert module.LANES.index("inward") in result.lane
