"""Attacks that see only labels, against closed forms and hooks."""

import pytest
import torch
from oracles import DEVICES, Counter, Wrapped, linear, lp, pixelwise, robust, seeded, size

import advgen
from advgen.synthesizer.plan import best_plan

WALKS = {"cgba": "l2", "hopskipjump": "l2", "boundary": "l2", "rays": "linf", "sparse-walk": "l0"}
ATTACKS = [*WALKS, "label-descent"]
SMALL = (3, 4, 4)
TARGETED = {"specificity": "static-target"}


def labels(norm, eps, queries=100, **more):
    knowledge = {"label-only": {}, "query-limited": {"queries": queries}}
    return lp(norm, eps, model_knowledge=knowledge, **more)


def preset(attack, queries=100, **more):
    norm, eps = (WALKS[attack], "min") if attack in WALKS else ("linf", 0.05)
    return labels(norm, eps, queries, attack=attack, **more)


def run(spec, model, x, y=None, **parameters):
    return advgen.load(spec).attack(model, x, y, **parameters)


def excess(model, x, y, adversarial, norm):
    """For each image, the size of its change over the least that changes its label."""
    ratios = []
    for image, found in enumerate(size(adversarial, x, norm).tolist()):
        low, high = 0, found
        for _ in range(10):
            middle = (low + high) / 2
            is_safe = robust(model, x[image, None], y[image, None], norm, middle)
            low, high = (middle, high) if is_safe else (low, middle)
        ratios.append(found / high)
    return torch.tensor(ratios)


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        (labels("linf", 0.03), "rays"),
        (labels("linf", 0.03, **TARGETED), "rays"),
        (labels("linf", 0.03, optimization="first-order"), "hopskipjump"),
        (labels("l2", "min"), "cgba"),
        (labels("l1", 5), "reweighted-walk"),
        (labels("l0", 5), "sparse-walk"),
        (labels("l2", "min", optimization="evolution-sampling"), "boundary"),
        (labels("linf", 0.03, task="segmentation"), "label-descent"),
        (labels("linf", 0.03, scope="universal"), "label-descent"),
    ],
)
def test_defaults(spec, name):
    assert best_plan(spec).name == name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("attack", "norm", "slack"),
    [
        ("cgba", "l2", 1.02),
        ("hopskipjump", "l2", 1.1),
        ("boundary", "l2", 1.02),
        ("hopskipjump", "linf", 1.2),
        ("hopskipjump", "l1", 1.5),
        ("reweighted-walk", "l1", 1.1),
        ("corner-walk", "l1", 1.03),
        ("rays", "linf", 1.1),
        ("sparse-walk", "l0", 1.01),
    ],
)
def test_walks_come_near_the_closed_form(attack, norm, slack, device):
    model, x, y = linear(classes=2, shape=SMALL, count=7)
    result = run(labels(norm, "min", 800, attack=attack), model.to(device), x, y)
    assert result.success.all()
    assert (model.cpu()(result.adversarial).argmax(1) != y).all()
    assert excess(model, x, y, result.adversarial, norm).median() <= slack


@pytest.mark.parametrize(
    ("norm", "eps", "slack"),
    [("linf", 0.08, 1.2), ("l2", 0.5, 1.1), ("l1", 1.5, 1.25), ("l0", 3, 1.5)],
)
def test_a_bound_holds_and_a_broken_image_costs_no_more_queries(norm, eps, slack):
    model, x, y = linear(classes=2, shape=SMALL, count=24)
    result = run(labels(norm, eps, 800), model, x, y)
    breakable, within_reach = (~robust(model, x, y, norm, each) for each in (eps, eps / slack))
    assert (size(result.adversarial, x, norm) <= eps * 1.0001).all()
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != y)
    assert result.success[within_reach].all()
    assert within_reach.any()
    assert result.queries[result.success].max() < 800 == result.queries[~breakable].min()


@pytest.mark.parametrize("attack", ATTACKS)
def test_scores_cannot_be_seen(attack):
    """Victims that agree on every label get the same attack, byte for byte."""
    model, x, y = linear(count=6)
    victims = [
        Wrapped(model, lambda model, x: model(x).argsort(1).argsort(1).float().exp()),
        lambda images: model(images).argmax(1),
        lambda images: model(images).argmax(1).numpy(),
        lambda images: model(images).argmax(1).tolist(),
    ]
    counter = Counter(model)
    expected = run(preset(attack), model, x, y)
    assert expected.success.any()
    for victim in victims:
        assert torch.equal(run(preset(attack), victim, x, y).adversarial, expected.adversarial)
    assert counter.backward == 0


@pytest.mark.parametrize("attack", ["square", "nes", "pgd"])
def test_an_attack_that_needs_more_than_labels_is_refused(attack):
    with pytest.raises(ValueError, match=r"scores|gradients"):
        advgen.generate(labels("linf", 0.03, attack=attack))


def test_a_function_that_returns_labels_can_be_evaluated():
    model, x, y = linear(classes=2, shape=SMALL, count=16)
    spec, exact = labels("linf", 0.08, 400), robust(model, x, y, "linf", 0.08).sum()
    result = advgen.evaluate(spec, lambda images: model(images).argmax(1).tolist(), x, y)
    assert result.clean_accuracy == 1
    assert exact <= 16 * result.robust_accuracy <= exact + 1 < 16


def test_answers_that_are_not_labels_are_named():
    _, x, y = linear(count=2)
    with pytest.raises(ValueError, match="integer labels"):
        run("cgba", lambda images: ["cat"] * len(images), x, y)


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("count", [1, 3])
def test_a_limit_counts_every_image_and_is_never_passed(attack, count):
    """No labels are given, so even the clean prediction has to be paid for."""
    model, x, _ = linear(count=count)
    module, seen = advgen.load(preset(attack)), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    inputs = {"examples": linear(count=200, seed=1)[1]} if attack in WALKS else {"eps": 1e-4}
    for limit in 1, 2, 3, 7, 31, 100:
        seen.clear()
        result = module.attack(model, x, queries=limit, **inputs)
        images = torch.cat(seen)
        assert result.queries.sum() == len(images)
        assert 0 < result.queries.max() <= limit
        assert 0 <= images.min() <= images.max() <= 1
    # A walk asks one question at a time; a descent stops when a whole estimate no longer fits.
    assert result.queries.min() >= (100 if attack in WALKS else 100 - 17)


@pytest.mark.parametrize(
    ("attack", "norm"), [("cgba", "l2"), ("boundary", "l2"), (None, "linf"), (None, "l0")]
)
def test_targets_are_reached_at_a_fraction_of_the_distance_to_an_image_of_theirs(attack, norm):
    model, x, y = linear(classes=4, shape=SMALL, count=24)
    donors = (y != y[:, None]).byte().argmax(1)
    result = run(labels(norm, "min", 300, attack=attack, **TARGETED), model, x, y, target=y[donors])
    assert result.success.all()
    assert torch.equal(model(result.adversarial).argmax(1), y[donors])
    assert (size(result.adversarial, x, norm) / size(x[donors], x, norm)).median() < 0.2


def with_a_rare_class(model, prototype):
    """Class 10 lies only around the prototype, where no noise will come."""

    def victim(images):
        is_near = (images - prototype).flatten(1).norm(dim=1) < 2
        return model(images).argmax(1).masked_fill(is_near, 10)

    return victim


@pytest.mark.parametrize("attack", WALKS)
@pytest.mark.parametrize("origin", ["from-images", "from-noise"])
def test_an_image_without_a_start_says_so_and_the_rest_go_on(attack, origin):
    model, x, y = linear(classes=2, count=4)
    target = (1 - y).index_fill(0, torch.tensor(1), 10)
    spec = preset(attack, 300, blocks={"origin": origin}, **TARGETED)
    result = run(spec, lambda images: model(images).argmax(1), x, y, target=target)
    assert result.started.tolist() == result.success.tolist() == [True, False, True, True]
    assert torch.equal(result.adversarial[1], x[1])
    assert result.queries[1] < 50 < 290 < result.queries[result.started].min()


def test_a_start_beyond_the_bound_is_still_a_start():
    model, x, y = linear(count=4)
    result = run(labels("l2", 1e-4), model, x, y)
    assert result.started.all()
    assert not result.success.any()
    assert torch.equal(result.adversarial, x)


@pytest.mark.parametrize("attack", ["cgba", "hopskipjump", "boundary"])
def test_examples_give_a_start_where_noise_does_not(attack):
    model, x, y = linear(count=3)
    examples = linear(count=9, seed=1)[1]
    victim, spec = with_a_rare_class(model, examples[5]), preset(attack, 200, **TARGETED)
    assert not run(spec, victim, x, y, target=10).started.any()
    result = run(spec, victim, x, y, target=10, examples=examples)
    least = size(examples[5, None], x, "l2") - 2
    assert result.started.all()
    assert (victim(result.adversarial) == 10).all()
    assert (size(result.adversarial, x, "l2") < 1.02 * least).all()
    with pytest.raises(ValueError, match="examples must be images"):
        run(spec, victim, x, y, target=10, examples=255 * examples)


def test_an_image_that_is_already_wrong_takes_one_query():
    model, x, y = linear(count=3)
    y[0] = (y[0] + 1) % 10
    result = run(preset("cgba"), model, x, y)
    assert (result.queries[0], result.started[0], result.success[0]) == (1, True, True)
    assert torch.equal(result.adversarial[0], x[0])


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_refusal_to_answer_is_no_success(attack):
    _, x, y = linear(count=2)
    result = run(preset(attack), lambda images: [-1] * len(images), x, y)
    assert not result.success.any()
    assert result.adversarial.isfinite().all()


@pytest.mark.parametrize("scope", ["individual", "universal"])
@pytest.mark.parametrize("target", [None, 1])
def test_segmentation_from_label_maps_beats_noise(scope, target):
    model, x, y = pixelwise(shape=SMALL, count=4)
    goal, inputs = ({}, {}) if target is None else (TARGETED, {"target": target})
    spec = labels("linf", 0.15, 300, task="segmentation", scope=scope, **goal)
    counter = Counter(model)
    result = run(spec, lambda images: model(images).argmax(1), x, y, outputs=4, **inputs)
    assert result.queries.sum() == counter.forward <= 300 * len(x)
    assert (size(result.adversarial, x, "linf") <= 0.15 * 1.0001).all()

    def gained(images):
        predicted = model(images.clamp(0, 1)).argmax(1)
        return (predicted != y if target is None else (predicted == target) & (y != target)).sum()

    noises = 0.15 * seeded(0, lambda: torch.randn(10, *x.shape)).sign()
    assert gained(result.adversarial) > max(gained(x + noise) for noise in noises)


@pytest.mark.parametrize("scope", ["individual", "universal"])
def test_a_walk_meets_a_share_of_the_pixels(scope):
    model, x, y = pixelwise(shape=SMALL, count=3)
    spec = labels("l2", "min", 300, attack="cgba", task="segmentation", scope=scope)
    result = run(spec, model, x, y, share=0.5)
    wrong = (model(result.adversarial).argmax(1) != y).float().mean((1, 2))
    assert torch.equal(result.success, wrong > 0.5)
    assert result.success.sum() >= 2
