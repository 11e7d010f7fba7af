"""Limits that several attacks share, the gate, comparisons, and what may be resumed."""

import json
import statistics
from pathlib import Path

import numpy
import pytest
import torch
from hiding_models import with_reversed_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import Counter, Wrapped, linear, lp, pixelwise, with_hidden_weights
from torch import nn
from typer.testing import CliRunner

import advgen
from advgen.cli import app
from advgen.evaluation.attacks.execution import spent_in_step
from advgen.evaluation.errors import InadmissibleAttack, InputError
from advgen.evaluation.progress import Progress

SPEC = lp("linf", 3 / 255)
REMOVE = {"dynamic-target": {"remove": [1]}}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def limited(queries, eps=0.01):
    return lp("linf", eps, model_knowledge={"query-limited": {"queries": queries}})


@pytest.mark.parametrize("queries", [2, 7, 100])
def test_several_attacks_share_one_query_limit(queries):
    model, x, y = linear(count=16)
    counter = Counter(model)
    advgen.evaluate(limited(1), model, x, y, attack="square")
    overhead, counter.forward = counter.forward + 2 * len(x), 0  # probes, and the verifier's passes
    result = advgen.evaluate(limited(queries), model, x, y, attack=["square", "simba", "nes"])
    assert 0.6 * queries < result.queries.max() <= queries
    assert counter.forward <= queries * len(x) + overhead


@pytest.mark.parametrize("attacks", [["pgd", "apgd"], ["fgsm", "race"], ["race", "pgd"]], ids=str)
def test_several_attacks_share_one_cap_on_passes(attacks):
    result = advgen.evaluate(SPEC | {"passes": 30}, *linear(count=16), attack=attacks)
    assert result.passes.sum() <= 30 * 16


def test_each_bound_of_a_sweep_keeps_the_query_limit():
    assert advgen.evaluate(limited(40, 0.03), *linear(count=8), sweep=4).queries.max() <= 40


def test_a_callable_that_overspends_is_refused():
    def greedy(model, x, y):
        return [model(x) is None or x for _ in range(11)][-1]

    assert (
        advgen.evaluate(limited(11), *linear(count=4), attack=greedy).queries.tolist() == [11] * 4
    )
    with pytest.raises(InadmissibleAttack, match="44 queries"):
        advgen.evaluate(limited(10), *linear(count=4), attack=greedy)


def test_a_list_of_attacks_is_reported_under_the_greatest_knowledge():
    result = advgen.evaluate({"passes": 20}, *linear(count=4), attack=["simba", "pgd"])
    assert "model-knowledge.white-box" in result.spec
    assert result.spec.values("imperceptibility.lp")["norm"] == "l2"


def test_a_preset_that_queries_takes_the_surrogate_as_its_prior():
    model, x, y = linear(count=4)
    result = advgen.evaluate({"passes": 60}, model, x, y, attack="p-rgf", surrogate=model)
    assert result.spec.chosen("model-basis") == ["victim-model", "surrogate-model"]
    assert result.success.any()


@settings(deadline=None, derandomize=True, max_examples=30, database=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=20))
def test_passes_spent_in_step_are_the_sum_of_pairwise_minima(counts):
    expected = [sum(min(own, other) for other in counts) for own in counts]
    assert spent_in_step(torch.tensor(counts)).tolist() == expected


@pytest.mark.parametrize("count", [2, 3, 6])
def test_the_median_distance_is_the_median(count):
    result = advgen.evaluate(lp("l2", "min", passes=100), *linear(count=count))
    assert result.metrics["median_distance"] == statistics.median(result.distance.tolist())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": -1}, "the seed must be a whole number"),
        ({"seed": 2**70}, "the seed must be a whole number"),
        ({"seed": 0.5}, "the seed must be a whole number"),
        ({"shard_size": 0}, "the shard size"),
        ({"attack": []}, "empty"),
        ({"attack": 3}, "name or a callable"),
    ],
)
def test_options_that_make_no_sense_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        advgen.evaluate(SPEC, *linear(count=2), **options)


def test_numbers_from_numpy_and_torch_are_numbers():
    sweep = torch.tensor([1 / 256])
    result = advgen.evaluate(SPEC, *linear(count=2), seed=numpy.int64(3), sweep=sweep, out="run")
    assert (result.seed, result.bounds) == (3, [1 / 256])


@pytest.mark.parametrize(
    ("spec", "build"),
    [
        (lp("linf", 0.1, passes=2), linear),
        (lp("l2", 0.5, passes=1, attack="pgd"), linear),
        (lp("linf", 0.03, passes=6, model_knowledge="output-transparent"), linear),
        (lp("l2", 2, passes=3, model_knowledge="label-only"), linear),
        (lp("l2", "min", passes=4), linear),
        (lp("linf", 0.1, passes=2), pixelwise),
        (lp("linf", 0.02, passes=6, scope="universal"), linear),
    ],
)
def test_a_cap_that_ends_an_attack_too_soon_withholds_the_claim(spec, build):
    result = advgen.evaluate(spec, *build(count=16))
    assert any("Raise `passes`" in reason for reason in result.withheld)


@pytest.mark.parametrize(
    "spec", [lp("linf", 0.01, passes=60), lp("l2", "min", passes=400), limited(5)]
)
def test_a_cap_that_is_enough_and_a_limit_on_queries_withhold_nothing(spec):
    assert not advgen.evaluate(spec, *linear(count=16)).withheld


def test_a_cap_does_not_hide_misleading_gradients():
    model, x, y = linear(2, count=8)
    masked = Wrapped(model, with_reversed_gradients)
    assert advgen.evaluate(lp("linf", 0.03, passes=500), masked, x, y, attack="pgd").withheld


def rare_class():
    model = nn.Conv2d(3, 2, 1).requires_grad_(False)
    model.weight.zero_()[1] = 1
    model.bias.copy_(torch.tensor([0, -1.5]))
    return model


def gate(spec, least, brightness):
    x = torch.full((4, 3, 16, 16), 0.2)
    x[..., :3, :3] = brightness
    numpy.savez("data.npz", x=x.numpy())
    words = json.dumps(spec), "--model", "test_verdicts:rare_class", "--data", "data.npz"
    return CliRunner().invoke(app, ["evaluate", *words, "--fail-under", least])


@pytest.mark.parametrize(
    ("goal", "brightness", "code", "reason"),
    [
        (REMOVE, 0.51, 1, "withstood 0.00%"),
        (REMOVE, 0.9, 0, ""),
        (REMOVE, 0.2, 1, "nothing was tested"),
        ({"static-target": {"target": 0}}, 0.51, 1, "withstood 0.00%"),
        ({"confusing-target": {"classes": [1], "grow": -1}}, 0.51, 1, "withstood 0.00%"),
        ("untargeted", 0.51, 0, ""),
    ],
)
def test_the_gate_reads_the_goal(goal, brightness, code, reason):
    """The rare class covers 3.5% of the pixels, so pixel accuracy hardly moves."""
    done = gate(lp("linf", 0.03, specificity=goal), "75%", brightness)
    assert done.exit_code == code
    assert reason in done.stderr


def compared(first="a", second="b"):
    done = CliRunner().invoke(app, ["compare", first, second])
    return done.exit_code, " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("other", "build", "cause"),
    [
        (lp("linf", 0.001), linear, "imperceptibility"),
        (lp("l2", 3 / 255), linear, "imperceptibility"),
        (limited(20, 3 / 255), linear, "model-knowledge"),
        (SPEC | {"specificity": "static-target"}, linear, "specificity"),
        (SPEC, pixelwise, "task"),
        (SPEC | {"attack": "fgsm"}, lambda count: linear(count=count, seed=1), "different attacks"),
    ],
)
def test_runs_that_answer_different_questions_get_no_verdict(other, build, cause):
    advgen.evaluate(SPEC, *linear(count=8), out="a")
    advgen.evaluate(other, *build(count=8), out="b")
    code, text = compared()
    assert code == 2
    assert cause in text.partition("no verdict")[2]


def test_two_attacks_on_one_model_are_compared_as_attacks():
    model, x, y = linear()
    network = nn.Sequential(model[0], nn.Linear(192, 10))
    network.load_state_dict(model.state_dict())
    advgen.evaluate(lp("linf", 0.02), network, x, y, out="a")
    advgen.evaluate(lp("linf", 0.02), network, x, y, out="b", attack="apgd")
    assert advgen.compare("a", "b").is_about_attacks
    assert "robust:" not in compared()[1]


@pytest.mark.parametrize(
    ("spec", "figure"),
    [
        (lp("linf", "min", parameters={"steps": 150}), "median_distance"),
        (lp("linf", 0.01, specificity={"static-target": {"target": 0}}), "withstood"),
    ],
)
def test_a_comparison_is_about_the_goal(spec, figure):
    model, x, y = linear(count=24)
    for name, each in ("a", model), ("b", with_hidden_weights(model, x)):
        advgen.evaluate(spec, each, x, y, out=name)
    found = advgen.compare("a", "b")
    assert (found.figure, found.verdict) == (figure, "worse")
    assert found.change == found.second[figure] - found.first[figure] < 0
    assert (compared()[0], compared("b", "a")[0]) == (1, 0)


def test_vanished_pedestrians_make_a_run_worse_whatever_its_pixel_accuracy():
    x = torch.full((8, 3, 16, 16), 0.2) + torch.arange(8).view(-1, 1, 1, 1) / 1000
    x[..., :3, :3] = 0.6
    frail = rare_class()
    frail.bias[1] = -1.79
    for name, model in ("a", rare_class()), ("b", frail):
        advgen.evaluate(lp("linf", 0.03, specificity=REMOVE), model, x, out=name)
    assert advgen.compare("a", "b").change == -1
    assert compared()[0] == 1


class StopsAfterOneShard(Progress):
    def finished(self, images):
        raise KeyboardInterrupt


def interrupt(model, x, **options):
    with pytest.raises(KeyboardInterrupt):
        progress = StopsAfterOneShard()
        advgen.evaluate(SPEC, model, x, out="run", shard_size=8, progress=progress, **options)
    assert list(Path("run/parts").iterdir())


@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize(
    "change", [lambda z: z.flip(3), lambda z: z * 0.98, lambda z: (z * 15).round() / 15]
)
def test_a_run_does_not_go_on_with_another_forward(change, noise):
    model, x, _ = linear()
    victim = Wrapped(model, lambda model, z: model(z + noise * torch.randn_like(z)))
    interrupt(victim, x, attack="bim")
    victim.function = lambda model, z: model(change(z) + noise * torch.randn_like(z))
    with pytest.raises(InputError, match=r"changed.*start afresh"):
        advgen.evaluate(SPEC, victim, x, out="run", shard_size=8, attack="bim")


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-100],
        lambda content: b"",
        lambda content: content[:-9] + bytes(9),
        lambda content: content[:9000] + bytes(50) + content[9050:],
    ],
    ids=["cut short", "empty", "end overwritten", "middle overwritten"],
)
def test_a_damaged_shard_is_named_and_can_be_redone(damage):
    model, x, _ = linear()
    interrupt(model, x)
    path = Path("run/parts/shard-000000.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"shard-000000\.safetensors is damaged"):
        advgen.evaluate(SPEC, model, x, out="run", shard_size=8)
    path.unlink()
    whole = advgen.evaluate(SPEC, model, x, out="run", shard_size=8)
    assert torch.equal(advgen.open_run("run").adversarial, whole.adversarial)
    path.unlink()
    with pytest.raises(InputError, match=r"shard-000000\.safetensors is missing"):
        advgen.open_run("run").adversarial  # noqa: B018
