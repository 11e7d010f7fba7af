"""Scores and gradients that a model hides, against the same model with nothing hidden."""

import importlib.util
from functools import partial

import numpy
import pytest
import torch
from hiding_models import STEPS, Residual, quantised
from oracles import Counter, Wrapped, linear, lp, pixelwise, robust, seeded
from torch import nn
from torch.nn import functional

import advgen
from advgen.evaluation.errors import InputError
from advgen.templates.blocks.outputs import read_scores
from advgen.templates.blocks.recovery.bridge import straight_through
from advgen.templates.blocks.recovery.decisions import scores_behind
from advgen.templates.blocks.recovery.quantisation import float_twin
from advgen.templates.blocks.recovery.replay import replayed_twin
from advgen.templates.blocks.recovery.selections import soft_selection

EPS = 3 / 255
SPEC = lp("linf", EPS)
BRIDGES = [straight_through, float_twin, soft_selection]


def pictures(count=3):
    """Smooth, with some grain."""
    coarse, grain = seeded(0, lambda: (torch.rand(count, 3, 8, 8), torch.rand(count, 1, 24, 24)))
    return 0.8 * functional.interpolate(coarse, 24, mode="bilinear") + 0.2 * grain


def scores_and_gradient(network, x, block=None):
    reader = partial(block, reader=read_scores) if block else read_scores
    x = x.clone().requires_grad_()
    scores = reader(network, x.clone()).flatten(1)
    weights = seeded(1, lambda: torch.randn_like(scores))
    return scores.detach(), torch.autograd.grad((weights * scores).sum(), x)[0].flatten(1)


def on_grid(**options):
    model, x, _ = linear(**options)
    x = (x * 255).round() / 255
    return model, x, model(x).argmax(1)


def detail(result, name):
    return " ".join(each.detail for each in result.checks if each.name == name)


def stored_attack(folder):
    found = importlib.util.spec_from_file_location("stored", folder / "attack.py")
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module.attack


@pytest.mark.parametrize("bridge", BRIDGES)
@pytest.mark.parametrize("name", STEPS)
def test_a_bridge_keeps_the_values_and_finds_the_gradient_of_the_smooth_step(name, bridge):
    (step, smooth), x = STEPS[name], pictures()
    scores, gradient = scores_and_gradient(lambda z: step(z).flatten(1).sin(), x, bridge)
    assert torch.equal(scores, step(x).flatten(1).sin())
    _, gradient = scores_and_gradient(lambda z: step(z).flatten(1), x, bridge)
    _, wanted = scores_and_gradient(lambda z: smooth(z).flatten(1), x)
    is_lossy = "jpeg" in name or name == "median"
    assert functional.cosine_similarity(gradient, wanted).min() > (0.9 if is_lossy else 0.99)
    assert float(gradient.norm() / wanted.norm()) == pytest.approx(1, rel=0.3 if is_lossy else 0.1)


BETWEEN = {
    "numpy": lambda z: torch.from_numpy(z.detach().numpy().round(2)),
    "channels last": lambda z: torch.tensor(z.detach().numpy().transpose(0, 2, 3, 1)).movedim(3, 1),
    "flattened": lambda z: torch.tensor(z.detach().numpy().reshape(len(z), -1)).view_as(z),
    "int8": lambda z: (50 * z).to(torch.int8) / 50,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_steps_between_layers_and_after_the_last_are_bridged_too(name):
    first, last = seeded(0, lambda: (nn.Conv2d(3, 8, 3), nn.Conv2d(8, 6, 5, 3)))

    def hidden(z):
        return last(BETWEEN[name](first(STEPS["cast"][0](z)))).flatten(1).detach().numpy()

    _, gradient = scores_and_gradient(hidden, pictures(), straight_through)
    _, wanted = scores_and_gradient(lambda z: last(first(z)).flatten(1), pictures())
    assert torch.allclose(gradient, wanted, atol=0.01 * wanted.abs().max())


def test_noise_from_numpy_is_not_taken_for_the_image():
    def step(z):
        noise = numpy.random.default_rng(0).normal(size=z.detach().numpy().shape)
        return (z + torch.from_numpy(noise).float()).flatten(1)

    found, wanted = (
        scores_and_gradient(each, pictures(), straight_through)[1]
        for each in (step, lambda z: z.flatten(1))
    )
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("kind", ["static", "dynamic", "fx"])
def test_a_float_twin_has_the_values_of_int8_and_the_gradients_of_the_float_model(kind):
    model, x = seeded(0, Residual).eval(), pictures(8)
    small = quantised(kind, model, x)
    scores, gradient = scores_and_gradient(small, x, float_twin)
    assert torch.equal(scores, small(x))
    assert functional.cosine_similarity(gradient, scores_and_gradient(model, x)[1]).mean() > 0.9


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["static", "fx", "rounding"])
def test_the_kernels_of_torchscript_are_replayed(kind):
    model, x = seeded(0, Residual).eval(), pictures(8)
    rounding = Wrapped(model, lambda model, z: model((z * 255).round_().byte() / 255))
    scripted = torch.jit.trace(rounding if kind == "rounding" else quantised(kind, model, x), x)
    scores, gradient = scores_and_gradient(scripted, x, replayed_twin)
    assert torch.equal(scores, scripted(x))
    assert functional.cosine_similarity(gradient, scores_and_gradient(model, x)[1]).mean() > 0.9
    result = advgen.evaluate(SPEC, scripted, x, attack="fgsm")
    assert "TorchScript" in detail(result, "gradients")


def exported(folder, model, x, form="float"):
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter([{"x": x.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    plain, path = folder / "float.onnx", folder / f"{form}.onnx"
    axes = {"x": {0: "n"}}
    torch.onnx.export(model, (x,), plain, dynamo=False, input_names=["x"], dynamic_axes=axes)
    unsigned = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(plain, path, weight_type=unsigned)
    elif form != "float":
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(
            plain, path, Images(), layout, activation_type=unsigned, weight_type=unsigned
        )
    return advgen.load_model(str(path))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["float", "QDQ", "QOperator", "dynamic"])
def test_an_onnx_graph_has_its_own_values_and_the_gradients_of_its_source(form, tmp_path):
    model, x = seeded(0, Residual).eval(), pictures(8)
    graph = exported(tmp_path, model, x, form)
    scores, gradient = scores_and_gradient(graph, x, None if form == "float" else straight_through)
    assert torch.equal(scores, graph(x))
    likeness = functional.cosine_similarity(gradient, scores_and_gradient(model, x)[1]).mean()
    assert likeness > (0.9999 if form == "float" else 0.85)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_graph_is_only_converted_for_a_white_box_adversary(tmp_path):
    model, x, y = linear(count=24)
    graph = exported(tmp_path, nn.Sequential(model, nn.Softmax(1)), x)
    advgen.evaluate(SPEC | {"model-knowledge": {"query-limited": {"queries": 5}}}, graph, x, y)
    assert graph.twin is None
    result = advgen.evaluate(SPEC, graph, x, y)
    assert torch.equal(~result.success, robust(model, x, y, "linf", EPS))
    assert "onnxruntime" in detail(result, "gradients")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_conversion_that_disagrees_with_onnxruntime_is_not_used(tmp_path, monkeypatch):
    model, x, y = linear(count=4)
    monkeypatch.setattr("onnx2pytorch.ConvertModel", lambda graph: linear(seed=1)[0])
    result = advgen.evaluate(SPEC | {"passes": 20}, exported(tmp_path, model, x), x, y)
    assert "are off by" in detail(result, "gradients")


def winners_by_threshold(z):
    return z * (z >= z.topk(2, 1).values[:, -1:]).to(z)


def winners_by_mask(z):
    return z * torch.zeros_like(z).scatter_(1, z.topk(2, 1).indices, 1)


def winners_by_value(z):
    values, indices = z.topk(2, dim=1)
    return torch.zeros_like(z).scatter(1, indices, values)


def winners_by_assignment(z):
    kept = z.clone()
    kept[z < z.kthvalue(4, 1, keepdim=True).values] = 0
    return kept


SELECTIONS = {
    "threshold": winners_by_threshold,
    "mask": winners_by_mask,
    "values": winners_by_value,
    "assignment": winners_by_assignment,
    "where": lambda z: torch.where(z > 2.995, z, 0),
    "median": lambda z: z.median(1, keepdim=True).values.expand_as(z),
    "sort": lambda z: z.sort(1).values[:, 3:4].expand_as(z),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_soft_selection_shows_what_is_nearly_selected(name):
    # The third value just misses every selection but the median, which the fourth just misses.
    x = torch.tensor([5.0, 3.0, 2.99, 2.98, -9.0]).view(1, 5, 1, 1).requires_grad_()
    select = SELECTIONS[name]
    soft = soft_selection(lambda z: select(z.flatten(1)), x, reader=read_scores).flatten()
    hard = select(x.flatten(1)).flatten()
    assert torch.equal(soft, hard)
    near = 3 if name == "median" else 2
    exact, softened = (torch.autograd.grad(each[2], x)[0].flatten() for each in (hard, soft))
    assert exact[near] == 0
    assert softened[near] > 0.1
    assert softened[4].abs() < 0.01 * softened[near]


def test_a_binarised_input_is_attacked_through_its_threshold():
    model, x, _ = linear(2, count=24)
    low, high = ((x + each > 0.5).float() for each in (-0.05, 0.05))
    y = model((x > 0.5).float()).argmax(1)
    wants_more = (model[1].weight[1 - y] > model[1].weight[y]).view_as(x)
    exact = model(high.where(wants_more, low)).argmax(1) == y
    result = advgen.evaluate(lp("linf", 0.05), lambda z: model((z > 0.5).float()), x, attack="bim")
    assert 0 < exact.sum() < len(x)
    assert torch.equal(~result.success, exact)
    assert "softened" in detail(result, "gradients")


def votes_of(members, z):
    return sum(functional.one_hot(each(z).argmax(1), 10).float() for each in members)


DECISIONS = {
    "labels": lambda model, z: model(z).argmax(1),
    "labels of a softmax": lambda model, z: (1e3 * model(z)).softmax(1).max(1)[1],
    "labels from numpy": lambda model, z: model(z).detach().numpy().argmax(1),
    "labels under no_grad": torch.no_grad()(
        lambda model, z: model((z * 255).round() / 255).argmax(1)
    ),
    "one-hot": lambda model, z: functional.one_hot(model(z).argmax(1), 10).float(),
    "equal to the best": lambda model, z: ((s := model(z)) == s.amax(1, True)).float(),
    "votes": lambda model, z: votes_of([model, lambda z: 2 * model(z), model], z),
    "mode": lambda model, z: torch.stack([model(z), 3 * model(z)]).argmax(2).mode(0).values,
    "copies": lambda model, z: model(z.repeat_interleave(3, 0)).argmax(1).view(-1, 3).mode(1)[0],
}


@pytest.mark.parametrize("name", DECISIONS)
def test_the_scores_behind_a_decision_give_the_exact_answer(name):
    model, x, y = on_grid(count=24)
    result = advgen.evaluate(SPEC, Wrapped(model, DECISIONS[name]), x, y)
    assert torch.equal(~result.success, robust(model, x, y, "linf", EPS))
    assert "scores behind" in detail(result, "gradients")
    assert not result.withheld


@pytest.mark.parametrize("kind", [torch.long, torch.float32])
def test_the_logit_behind_a_threshold_gives_the_exact_answer(kind):
    model, x, y = linear(2, count=24)
    result = advgen.evaluate(SPEC, lambda z: (model(z).diff().sigmoid() > 0.5).to(kind), x, y)
    assert torch.equal(~result.success, robust(model, x, y, "linf", EPS))


def test_the_scores_behind_a_label_map_give_the_exact_answer():
    model, x, y = pixelwise(count=2)
    result = advgen.evaluate(SPEC, lambda z: model(z).argmax(1), x, y)
    assert result.robust_accuracy == pytest.approx(robust(model, x, y, "linf", EPS).float().mean())


def test_the_scores_behind_a_vote_always_have_its_winner_on_top():
    members, x = [linear(seed=seed)[0] for seed in range(3)], linear(count=200)[1]
    scores = scores_behind(partial(votes_of, members), x, reader=read_scores).flatten(1)
    assert torch.equal(scores.argmax(1), votes_of(members, x).argmax(1))
    assert len(scores.unique()) > 1900


def test_labels_with_nothing_behind_them_are_refused_under_white_box_knowledge():
    _, x, _ = linear(count=4)
    with pytest.raises(InputError, match="label-only"):
        advgen.evaluate(SPEC, lambda z: (z.numpy(force=True).sum((1, 2, 3)) % 3).astype(int), x)


HIDDEN = {
    "saturated softmax": lambda model, z: (1e4 * model(z)).softmax(1),
    "tiny": lambda model, z: 1e-5 * model(z),
    "numpy": lambda model, z: model(torch.from_numpy(z.numpy(force=True))).softmax(1),
    "side path": lambda model, z: model(z.detach()) - 1e-3 * (model(z) - model(z.detach())),
    "labels of a cast": lambda model, z: model((z * 255 + 0.5).byte() / 255).argmax(1),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_the_stored_attack_repeats_the_run_on_the_raw_model(name, tmp_path):
    model, x, y = on_grid(classes=2, count=24)
    hidden, exact = Wrapped(model, HIDDEN[name]), robust(model, x, y, "linf", EPS)
    result = advgen.evaluate(SPEC, hidden, x, y, attack="pgd", out=tmp_path / "run")
    assert torch.equal(~result.success, exact)
    assert torch.equal(~stored_attack(tmp_path / "run")(hidden, x, y).success, exact)


def test_a_black_box_adversary_does_not_look_inside(tmp_path):
    model, x, y = linear(count=4)
    spec = SPEC | {"model-knowledge": {"query-limited": {"queries": 20}}}
    advgen.evaluate(spec, lambda z: model(z).softmax(1), x, y, out=tmp_path / "run")
    source = (tmp_path / "run" / "attack.py").read_text("utf-8")
    assert "def log_probabilities" in source
    assert "_behind" not in source


def test_a_callable_attack_gets_logits():
    model, x, y = linear(count=4)
    seen = []

    def look(victim, x, y):
        seen.append(victim(x))
        return x

    advgen.evaluate(SPEC, lambda z: model(z).softmax(1), x, y, attack=look)
    assert torch.equal(seen[0], model(x))


def test_surrogates_with_different_outputs_each_get_their_own_remedy():
    model, x, y = on_grid(classes=2, count=24)
    surrogates = [Wrapped(model, HIDDEN[name]) for name in ("tiny", "saturated softmax", "numpy")]
    spec = SPEC | {"model-knowledge": "full-black-box"}
    result = advgen.evaluate(spec, model, x, y, attack="mi-fgsm", surrogate=surrogates)
    assert torch.equal(~result.success, robust(model, x, y, "linf", EPS))


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_an_int8_model_falls_where_its_float_model_clearly_does(kind):
    model, x, _ = linear(count=24)
    stubs = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
    small = quantised(kind, nn.Sequential(stubs[0], *model, stubs[1]), x)
    y = model(x).argmax(1)
    result = advgen.evaluate(lp("linf", 0.02), small, x, y)
    assert result.success[~robust(model, x, y, "linf", 0.015)].all()
    assert "float twin" in detail(result, "gradients")
    assert not result.withheld


def test_pillow_int8_and_an_argmax_are_all_seen_through():
    model, x = seeded(0, Residual).eval(), pictures(4)
    small = quantised("static", model, x)
    result = advgen.evaluate(SPEC, lambda z: small(STEPS["jpeg"][0](z)).argmax(1), x, attack="fgsm")
    assert "scores behind" in detail(result, "gradients")
    assert "float twin" in detail(result, "gradients")


def test_a_bridge_is_averaged_over_the_draws_of_a_random_model():
    model, x, y = linear(2, count=40)
    noisy = torch.no_grad()(lambda z: model(z + 0.05 * torch.randn_like(z)))
    result = advgen.evaluate(lp("linf", 0.02), noisy, x, y, attack="pgd")
    towards = (model[1].weight[1 - y] - model[1].weight[y]).sign().view_as(x)
    worst = (x + 0.02 * towards).clamp(0, 1).repeat(50, 1, 1, 1)
    reachable = (seeded(0, lambda: noisy(worst)).argmax(1) == y.repeat(50)).float().mean()
    assert result.robust_accuracy < reachable + 0.05
    assert "without gradients" in detail(result, "gradients")


@pytest.mark.parametrize("head", [lambda z: z, lambda z: z - z.detach().max(1, True).values])
def test_an_ordinary_model_gets_no_extra_block(head, tmp_path):
    model, x, y = linear(count=4)
    advgen.evaluate(SPEC, lambda z: head(model(z)), x, y, attack="pgd", out=tmp_path / "run")
    assert "called_through" not in (tmp_path / "run" / "attack.py").read_text("utf-8")


def test_all_passes_through_a_bridged_model_are_counted():
    model, x, y = linear(count=8)
    counter = Counter(model)
    result = advgen.evaluate(SPEC, lambda z: model(z.detach()), x, y, attack="pgd")
    # The probe that finds no gradient is booked with a backward pass of its two images.
    assert result.total_passes == counter.forward + counter.backward + 2
