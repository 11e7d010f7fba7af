"""A generated module reads outputs, labels and arguments rightly by itself, or says why not."""

import contextlib

import numpy as np
import pytest
import torch
from oracles import Counter, linear, lp, pixelwise, robust, seeded

import advgen
from advgen.synthesizer.plan import best_plan
from advgen.synthesizer.presets import presets

SINGLE_OUTPUTS = {
    "logit": lambda scores: scores.diff(),
    "flat logit": lambda scores: scores.diff()[:, 0],
    "probability": lambda scores: scores.softmax(1)[:, 1:],
    "flat probability": lambda scores: scores.softmax(1)[:, 1],
}


@pytest.mark.parametrize("form", SINGLE_OUTPUTS)
@pytest.mark.parametrize("attack", ["pgd", "race", "square", "rays", "di-fgsm"])
def test_a_single_output_is_read_as_what_it_is(attack, form):
    model, x, y = linear(classes=2, count=24)
    module = advgen.load(lp("linf", 0.02, attack=attack, passes=300))
    result = module.attack(lambda z: SINGLE_OUTPUTS[form](model(z)), x, y)
    assert result.success.any()
    assert (model(result.adversarial).argmax(1) != y)[result.success].all()
    if attack in ("pgd", "race"):
        assert torch.equal(result.success, ~robust(model, x, y, "linf", 0.02))


def test_a_single_output_that_could_be_either_is_refused():
    with pytest.raises(ValueError, match=r"\[1 - p, p\]"):
        advgen.load("pgd").attack(lambda z: z.mean((1, 2, 3)), torch.rand(2, 3, 4, 4))


@pytest.mark.parametrize("shape", [(1, 10), (10, 1), (1, 1, 10), (10, 1, 1)], ids=str)
@pytest.mark.parametrize("attack", ["race", "rays"])
def test_spare_axes_do_not_make_a_label_map(attack, shape):
    model, x, y = linear(count=6)
    run = advgen.load(lp("linf", 0.02, attack=attack, passes=40)).attack
    spare = run(lambda z: model(z).view(len(z), *shape), x, y)
    assert torch.equal(spare.adversarial, run(model, x, y).adversarial)


def guarded(detector):
    model, x, y = linear(count=4)
    spec = {"attack": "pgd", "imperceptibility": {"lp": {"eps": 0.1}, "detector": {}}}
    return advgen.load(spec).attack(model, x, y, detectors=[detector])


@pytest.mark.parametrize("offset", [-20, 0, 3])
def test_a_detector_that_gives_probabilities_is_refused_with_the_fix(offset):
    def probability(images):
        return (images.mean((1, 2, 3)) + offset).sigmoid()

    with pytest.raises(ValueError, match="Subtract its threshold"):
        guarded(probability)
    assert guarded(lambda images: probability(images) - 0.999).success.all()


def test_a_detector_that_runs_out_of_memory_keeps_its_gradient():
    gradients = []

    def detector(images):
        if images.requires_grad and len(images) > 1:
            raise torch.OutOfMemoryError
        gradients.append((len(images), images.requires_grad))
        return images.mean((1, 2, 3)) - 2

    assert guarded(detector).success.all()
    assert gradients[:2] == [(4, False), (1, True)]


@pytest.mark.parametrize(("classes", "is_void"), [(4, True), (255, True), (256, False)])
def test_255_is_void_only_where_it_is_no_class(classes, is_void):
    model, x, _ = pixelwise(classes=classes, count=2)
    counter, y = Counter(model), torch.full((2, 12, 16), 255)
    y[1] = -1
    result = advgen.load({"attack": "bim", "task": "segmentation"}).attack(model, x, y)
    assert result.success.tolist() == [not is_void, False]
    assert result.queries.sum() == counter.forward


@pytest.mark.parametrize("build", [linear, pixelwise])
def test_the_least_likely_class_is_reached(build):
    model, x, _ = build(count=4)
    task = "classification" if build is linear else "segmentation"
    spec = lp("linf", 1, task=task, specificity={"static-target": {"target": "Least_Likely"}})
    assert best_plan(spec).spec.values("specificity.static-target") == {"target": "least-likely"}
    result = advgen.load(spec).attack(model, x)
    reached = model(result.adversarial).argmax(1) == model(x).argmin(1)
    assert result.success.any()
    assert reached[result.success].float().mean() > 0.9


@pytest.mark.parametrize("knowledge", ["label-only", "full-black-box"])
def test_the_least_likely_class_takes_scores(knowledge):
    goal = {"static-target": {"target": "least-likely"}}
    with pytest.raises(advgen.SpecError, match="cannot read the victim's scores"):
        advgen.generate({"model-knowledge": knowledge, "specificity": goal})


PATCH = {
    "scope": "universal",
    "input-constraint": {"spatial": {"boxes": [0, 0, 4, 4]}},
    **lp("linf", 1),
}


def is_opaque(spec):
    module, delta = advgen.load(spec), seeded(0, lambda: torch.rand(1, 3, 4, 4) - 0.5)
    if not best_plan(spec).provides("cropped"):
        delta = torch.nn.functional.pad(delta, (0, 4, 0, 4))
    on_black, on_white = (module.apply(torch.full((1, 3, 8, 8), v), delta) for v in (0.0, 1.0))
    return torch.equal(on_black[..., :4, :4], on_white[..., :4, :4])


def test_a_shared_patch_is_opaque_under_every_preset_and_default():
    goals = ["untargeted", "static-target", "dynamic-target", "confusing-target"]
    specs = [{"attack": name} for name in presets()]
    specs += [{"task": "segmentation", "specificity": goal} for goal in goals]
    verdicts = {}
    for spec in specs:
        with contextlib.suppress(advgen.SpecError):
            verdicts[str(spec)] = is_opaque(PATCH | spec)
    assert len(verdicts) > 40
    assert [spec for spec, verdict in verdicts.items() if not verdict] == []


@pytest.mark.parametrize("space", ["overlay", "tiled", "strips"])
def test_a_stored_patch_that_pins_an_additive_space_stays_additive(space):
    module = advgen.load(PATCH | {"blocks": {"space": {"confined": {"space": space}}}})
    x, delta = seeded(0, lambda: (torch.rand(2, 3, 8, 8), torch.randn(1, 3, 8, 8)))
    expected = x.clone()
    expected[..., :4, :4] = (x + delta).clamp(0, 1)[..., :4, :4]
    assert torch.equal(module.apply(x, delta), expected)


@pytest.mark.parametrize("eps", [torch.tensor(0.25), np.float32(0.25), np.array(0.25)], ids=repr)
def test_eps_may_come_from_torch_or_numpy(eps):
    model, x, y = linear(count=3)
    expected = advgen.load("pgd").attack(model, x, y, eps=0.25).adversarial
    assert torch.equal(advgen.load("pgd").attack(model, x, y, eps=eps).adversarial, expected)
    stated = advgen.load(lp("linf", eps, attack="pgd"))
    assert torch.equal(stated.attack(model, x, y).adversarial, expected)


@pytest.mark.parametrize("eps", [torch.ones(3), -1, float("nan"), None], ids=repr)
def test_an_eps_that_is_no_size_is_named(eps):
    with pytest.raises(ValueError, match="eps must be one number"):
        advgen.load("pgd").attack(*linear(count=3), eps=eps)


def test_huge_limits_and_seeds():
    spec = lp("linf", 0.3, attack="square", model_knowledge="query-limited")
    result = advgen.load(spec).attack(*linear(count=3), queries=1e22, seed=-(2**70))
    assert result.success.all()
    for huge in {"passes": 1e22}, {"model-knowledge": {"query-limited": {"queries": "1e22"}}}:
        with pytest.raises(advgen.SpecError, match="beyond 1e15"):
            advgen.generate(huge)


def test_the_random_state_is_forked_for_the_accelerator_that_is_there(monkeypatch):
    asked, case = [], linear(count=1)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.random,
        "fork_rng",
        lambda devices, device_type: asked.append(device_type) or contextlib.nullcontext(),
    )
    advgen.load("fgsm").attack(*case)
    assert set(asked) == {"mps"}
