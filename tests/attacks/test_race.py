"""The race: its lanes, how they share the passes, and what it reports."""

import copy
import runpy

import pytest
import torch
from oracles import Counter, Wrapped, linear, lp, pixelwise, robust

import advgen
from advgen.evaluation.verify.transforms import dissimilarity
from advgen.synthesizer.plan import best_plan

KNOWLEDGE = "white-box", "output-transparent", "label-only"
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
    assert {module.LANES[each] for each in result.lane[result.success]} == {"multistart"}
    assert 0 < result.after[result.success].max() <= result.passes.sum()


def test_a_search_on_scores_takes_over_where_gradients_mislead():
    model, x, y = linear(2, count=24)
    decoy = linear(2, seed=1)[0]
    masked = Wrapped(model, lambda model, x: model(x).detach() + decoy(x) - decoy(x).detach())
    module = advgen.load(lp("linf", 0.03))
    result = module.attack(masked, x, y)
    breakable = ~robust(model, x, y, "linf", 0.03)
    assert result.success.sum() >= breakable.sum() - 1 > 5
    assert (result.lane > module.LANES.index("multistart")).sum() > breakable.sum() / 2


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


def lanes_of(spec):
    return getattr(advgen.load(spec), "LANES", ())


def test_every_weaker_adversary_has_a_lane():
    def first_lane(knowledge):
        return best_plan(lp("l2", 0.5, model_knowledge=knowledge)).name

    white, scores = (lanes_of(lp("l2", 0.5, model_knowledge=each)) for each in KNOWLEDGE[:2])
    assert {"multistart", *map(first_lane, KNOWLEDGE[1:])} <= {*white}
    assert {*map(first_lane, KNOWLEDGE[1:])} <= {*scores}


@pytest.mark.parametrize("knowledge", KNOWLEDGE[1:])
@pytest.mark.parametrize("eps", [0.3, "min"])
def test_no_lane_knows_more_than_the_adversary(knowledge, eps):
    model, x, y = linear(3, count=4)
    counter = Counter(model)
    victim = (lambda z: model(z).argmax(1)) if knowledge == "label-only" else model
    module = advgen.load(lp("l2", eps, model_knowledge=knowledge, passes=600))
    result = module.attack(victim, x, y)
    assert len(module.LANES) > 1
    assert counter.backward == 0
    assert counter.forward == result.queries.sum() <= 600 * len(x)


@pytest.mark.parametrize(
    "spec",
    [
        {"attack": "pgd"},
        {"blocks": {"loss": "margin"}},
        {"scope": "universal"},
        {"model-knowledge": "query-limited"},
        {"model-knowledge": "full-black-box"},
    ],
)
def test_where_one_attack_runs_alone(spec):
    assert not lanes_of(spec)


def test_a_surrogate_goes_first_and_costs_no_query():
    model, x, y = linear(count=16)
    counter, knowledge = Counter(model), {"query-limited": {"queries": 200}}
    bases = ["victim-model", "surrogate-model"]
    module = advgen.load(lp("linf", 0.03, model_knowledge=knowledge, model_basis=bases))
    result = module.attack(model, x, y, surrogate=copy.deepcopy(linear(count=16)[0]))
    assert {module.LANES[each] for each in result.lane[result.success]} == {"transfer"}
    assert result.success.sum() > 8
    assert result.queries[result.success].max() <= 3
    assert counter.forward == result.queries.sum()
    assert result.queries.max() <= 200


def test_a_relaxed_lane_counts_only_what_meets_every_constraint():
    """The detector fires on any change, so every success of the lane that ignores it is void."""
    model, x, y = linear(count=8)

    def detector(images):
        return torch.cdist(images.flatten(1), x.flatten(1), torch.inf).amin(1) - 1e-4

    spec = {"imperceptibility": {"lp": {"norm": "linf", "eps": 0.1}, "detector": {}}, "passes": 900}
    module = advgen.load(spec)
    result = module.attack(model, x, y, detectors=[detector])
    assert "multistart without the detectors" in module.LANES
    assert torch.equal(result.success, ~robust(model, x, y, "linf", 1e-4))


def test_a_lane_without_the_ssim_bound_is_held_to_it():
    model, x, y = linear(shape=(1, 12, 12), count=8)
    bounds = {"lp": {"norm": "linf", "eps": 0.3}, "attention": {"measure": "ssim", "eps": 1e-4}}
    module = advgen.load({"imperceptibility": bounds, "passes": 600})
    result = module.attack(model, x, y)
    assert "multistart without SSIM" in module.LANES
    assert (dissimilarity(x.double(), result.adversarial.double()) <= 1e-4).all()


def test_the_run_folder_repeats_the_race_and_holds_its_winner(tmp_path):
    model, x, y = linear(count=16)
    saturated = Wrapped(model, lambda model, z: (1e3 * model(z)).softmax(1))
    result = advgen.evaluate(lp("linf", 0.012), saturated, x, y, out=tmp_path / "run")
    whole, winner = (tmp_path / "run" / name for name in ("attack.py", "winner.py"))
    for path in whole, winner:
        again = runpy.run_path(path)["attack"](saturated, x, y)
        assert torch.equal(again.success, result.success)
    assert winner.stat().st_size < whole.stat().st_size / 1.5
    assert [*result.broken_by] == ["race: multistart"]
    assert result.broken_by.keys() <= result.to_dict()["lanes"].keys()


def test_on_a_random_model_each_likely_rival_has_a_lane():
    """The likeliest wrong class is out of reach, and its gradient leads away from the other."""
    x, y = torch.full((4, 1, 4, 4), 0.5), torch.zeros(4, dtype=torch.long)

    def model(images):
        change = (images + 0.02 * torch.randn_like(images) - 0.5).mean((1, 2, 3))
        return torch.stack([0 * change, -1 - 2 * change, 300 * change - 20], 1)

    for place, succeeds in (1, False), (2, True):
        optimizer = [{"towards-rival": {"place": place}}, "descend"]
        module = advgen.load(lp("linf", 0.1, blocks={"optimizer": optimizer}))
        assert module.attack(model, x, y).success.tolist() == [succeeds] * 4
    result = advgen.evaluate(lp("linf", 0.1), model, x, y)
    assert {"race: towards rival 1", "race: towards rival 2"} <= result.lanes.keys()
    assert result.robust_accuracy == 0
