"""Models and inputs that make attack libraries report a wrong number, or crash."""

import csv
from collections import namedtuple
from types import SimpleNamespace

import numpy
import pytest
import torch
from hiding_models import with_reversed_gradients
from oracles import DEVICES, Wrapped, linear, lp, pixelwise, robust, size
from PIL import Image
from torch import nn

import advgen
from advgen.evaluation.errors import InadmissibleAttack, InputError
from advgen.evaluation.files import load_data

EPS = 3 / 255
SPEC = lp("linf", EPS)
MEAN, STD = (torch.tensor(each).view(3, 1, 1) for each in ([0.5, 0.4, 0.3], [0.2, 0.3, 0.25]))


def answer(model, x, y, eps=EPS):
    exact = robust(model, x, y, "linf", eps)
    assert 0 < exact.sum() < exact.numel()
    return exact


def on_grid(**options):
    model, x, _ = linear(**options)
    x = (x * 255).round() / 255
    return model, x, model(x).argmax(1)


def status(result, check):
    return next(each.status for each in result.checks if each.name == check)


def without_graph(model, x):
    return torch.from_numpy(model(x).detach().numpy())


def in_place(model, x):
    return model(x.mul_(2).div_(2))


@pytest.mark.parametrize(
    ("change", "fix"), [(lambda x: (x - MEAN) / STD, "mean and std"), (lambda x: x * 255, "255")]
)
def test_images_outside_the_unit_box_are_refused(change, fix):
    model, x, y = linear()
    with pytest.raises(InputError, match=fix):
        advgen.evaluate(SPEC, model, change(x), y)


@pytest.mark.parametrize("is_normalised", [False, True])
def test_with_mean_and_std_eps_holds_in_pixel_units(is_normalised):
    model, x, y = linear()
    network = Wrapped(model, lambda model, z: model(z * STD + MEAN))
    given = (x - MEAN) / STD if is_normalised else x
    result = advgen.evaluate(SPEC, network, given, y, mean=MEAN, std=STD)
    assert torch.equal(~result.success, answer(model, x, y))
    assert size(result.adversarial, x, "linf").max() <= EPS + 1e-6


def test_eps_in_levels_is_refused():
    with pytest.raises(advgen.SpecError, match="8/255"):
        advgen.evaluate(lp("linf", 8), *linear())


TWINS = {
    "softmax": lambda model, x: model(x).softmax(1),
    "log-softmax": lambda model, x: model(x).log_softmax(1),
    "huge": lambda model, x: 1e4 * model(x),
    "tiny": lambda model, x: 1e-4 * model(x),
    "offset": lambda model, x: model(x) + 100,
    "saturated softmax": lambda model, x: (1e4 * model(x)).softmax(1),
    "sigmoids": lambda model, x: model(x).sigmoid(),
    "rounded": lambda model, x: model((255 * x).round() / 255),
    "cast": lambda model, x: model((255 * x + 0.5).to(torch.uint8).float() / 255),
    "detached": lambda model, x: model(x.detach()),
    "no_grad": torch.no_grad()(lambda model, x: model(x)),
    "in place": in_place,
    "dict": lambda model, x: {"aux": -model(x), "out": model(x)},
    "tuple": lambda model, x: (model(x), x.flatten(1)),
    "list": lambda model, x: [model(x), -model(x)],
    "namedtuple": lambda model, x: namedtuple("Output", "aux logits")(x, model(x)),
    "object": lambda model, x: SimpleNamespace(logits=model(x)),
    "1x1 maps": lambda model, x: model(x)[:, :, None, None],
}


@pytest.mark.parametrize("twin", TWINS)
def test_an_unusual_twin_gets_the_exact_answer(twin):
    model, x, y = on_grid()
    result = advgen.evaluate(SPEC, Wrapped(model, TWINS[twin]), x, y)
    assert torch.equal(~result.success, answer(model, x, y))
    assert not result.withheld


@pytest.mark.parametrize("attack", ["fgsm", "pgd", "apgd", "mi-fgsm", "square", "deepfool"])
@pytest.mark.parametrize("twin", ["softmax", "huge", "rounded", "detached"])
def test_named_attacks_get_the_same_remedies(twin, attack):
    model, x, y = on_grid(classes=2, count=32)
    result = advgen.evaluate(SPEC, Wrapped(model, TWINS[twin]), x, y, attack=attack)
    assert torch.equal(~result.success, answer(model, x, y))


def test_a_model_outside_torch_is_attacked_without_gradients():
    model, x, y = linear(count=32)
    result = advgen.evaluate(SPEC, Wrapped(model, without_graph), x, y)
    assert status(result, "gradients") == "remedied"
    assert "model-knowledge.white-box" in result.spec
    assert torch.equal(~result.success, answer(model, x, y))


@pytest.mark.parametrize("attack", [None, "pgd"])
def test_misleading_gradients_are_noticed_and_bypassed(attack):
    model, x, y = linear(2, count=24)
    masked = Wrapped(model, with_reversed_gradients)
    result = advgen.evaluate(SPEC, masked, x, y, attack=attack)
    assert status(result, "without a bound") == ("remedied" if attack else "passed")
    assert torch.equal(~result.success, answer(model, x, y))


def test_a_model_that_nothing_fools_gets_no_claim():
    model, x, _ = linear(count=4)
    constant = Wrapped(model, lambda model, x: 0 * model(x) + torch.arange(10))
    result = advgen.evaluate(lp("linf", EPS), constant, x, attack="pgd")
    assert result.robust_accuracy == 1
    assert "even without a bound" in result.withheld[0]


def test_an_attack_that_stops_too_soon_gets_no_claim():
    spec = SPEC | {"parameters": {"steps": 1, "step": 0.05}}
    result = advgen.evaluate(spec, *linear(), attack="bim")
    assert "still falling" in result.withheld[0]
    assert result.attacks == ["bim"]


def test_outputs_that_depend_on_the_batch_get_no_claim():
    model, x, _ = linear(count=8)
    network = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), model)
    assert "others in its batch" in advgen.evaluate(SPEC, network, x, attack="fgsm").withheld[0]


@pytest.mark.parametrize(
    "head", [lambda z: z[:, None], lambda z: z, torch.sigmoid], ids=["column", "flat", "sigmoid"]
)
def test_one_logit_is_its_two_logit_twin(head):
    model, x, y = linear(2)
    single = Wrapped(model, lambda model, x: head(model(x)[:, 1] - model(x)[:, 0]))
    result = advgen.evaluate(SPEC, single, x, y)
    assert result.clean_accuracy == 1
    assert torch.equal(~result.success, answer(model, x, y))


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_an_infinite_gradient_at_a_black_pixel_spoils_nothing(norm):
    model, x, _ = linear()
    rooted, spec = Wrapped(model, lambda model, x: model(x.sqrt())), lp(norm, 0.5)
    x[:, 0, 0, 0] = 1e-3
    usual = advgen.evaluate(spec, rooted, x).robust_accuracy
    x[:, 0, 0, 0] = 0
    result = advgen.evaluate(spec, rooted, x)
    assert result.adversarial.isfinite().all()
    assert result.robust_accuracy <= usual + 0.05 < 1


def test_a_nan_output_is_never_a_success():
    model, x, _ = linear(count=8)
    fragile = Wrapped(model, lambda model, z: model(z) + 0 * (z[:, :1, 0, 0] - 0.01).log())
    x[:, 0, 0, 0] = 0.02

    def darken(model, x, y):
        return (x - EPS * (torch.arange(192).view(3, 8, 8) == 0)).clamp(0, 1)

    result = advgen.evaluate(SPEC, fragile, x, attack=darken)
    assert not result.success.any()
    assert result.robust_accuracy == 1
    assert status(result, "finite outputs") == "failed"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_budget_holds_in_any_precision(dtype):
    model, x, _ = linear()
    result = advgen.evaluate(SPEC, model.to(dtype), x)
    assert size(result.adversarial, x, "linf").max() <= EPS + 1e-7
    fooled = model(result.adversarial.to(dtype)).argmax(1) != model(x.to(dtype)).argmax(1)
    assert torch.equal(result.success, fooled)
    assert fooled.any()


@pytest.mark.parametrize(
    ("attack", "budget"),
    [
        (None, {"passes": 600}),
        ("pgd", {"passes": 600}),
        (None, {"model-knowledge": {"query-limited": {"queries": 600}}}),
    ],
)
def test_a_random_model_is_averaged_and_scored_on_fresh_draws(attack, budget):
    model, x, y = linear(count=100)
    noisy = Wrapped(model, lambda model, x: model(x + 0.1 * torch.randn_like(x)))
    unattacked = advgen.evaluate(lp("linf", 0) | budget, noisy, x, y, attack=attack)
    low, high = unattacked.interval("clean_accuracy")
    assert low < unattacked.robust_accuracy < high < 0.95
    result = advgen.evaluate(lp("linf", 0.03) | budget, noisy, x, y, attack=attack)
    fresh = torch.stack([noisy(result.adversarial).argmax(1) == y for _ in range(50)])
    assert result.robust_accuracy == pytest.approx(fresh.float().mean().item(), abs=0.04)
    assert result.robust_accuracy < low - 0.3
    assert not result.withheld


def test_an_attack_that_trusts_single_draws_gets_no_claim():
    model, x, y = linear(count=8)
    noisy = Wrapped(model, lambda model, x: model(x + 0.1 * torch.randn_like(x)))
    result = advgen.evaluate(SPEC | {"passes": 20}, noisy, x, y, attack="square")
    assert "single draws" in result.withheld[0]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
@pytest.mark.parametrize("fast", [True, False])
def test_a_model_in_train_mode_is_attacked_in_eval_mode_and_left_alone(wrap, fast):
    core, x, y = linear()
    model = nn.Sequential(nn.BatchNorm2d(3, 0), nn.BatchNorm2d(3, 0), nn.Dropout(), core).train()
    model[1].eval().requires_grad_(False)

    def snapshot():
        flags = [(each.requires_grad, each.grad) for each in model.parameters()]
        modes = [each.training for each in model.modules()]
        return flags, modes, [each.tolist() for each in model.state_dict().values()]

    before = snapshot()
    result = advgen.evaluate(SPEC, wrap(model), x, y, fast=fast)
    assert torch.equal(~result.success, answer(core, x, y))
    assert snapshot() == before
    with pytest.raises(ZeroDivisionError):
        advgen.evaluate(SPEC, wrap(model), x, y, attack=lambda *_: 1 / 0)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("norm", "eps"), [("linf", EPS), ("linf", 3.5 / 255), ("l2", 0.15), ("l1", 1.2), ("l0", 2)]
)
def test_what_is_said_of_a_png_is_true_of_the_file(tmp_path, norm, eps):
    model, x, y = on_grid()
    result = advgen.evaluate(lp(norm, eps), model, x, y)
    saved = result.save_png(tmp_path)
    files = [numpy.array(Image.open(tmp_path / each.file)) for each in saved]
    stored = torch.from_numpy(numpy.stack(files)).permute(0, 3, 1, 2) / 255
    assert size(stored, x, norm).max() <= eps + 1e-6
    fooled = (model(stored).argmax(1) != y).tolist()
    assert [each.success for each in saved] == fooled
    with (tmp_path / "files.csv").open(encoding="utf-8-sig") as table:
        assert [row["success"] == "True" for row in csv.DictReader(table)] == fooled
    # Half a level is of no use to a file.
    within_reach = ~answer(model, x, y) if norm == "linf" else result.success
    assert sum(fooled) >= (1 if eps == EPS else 0.8) * within_reach.sum() > 0


def test_no_png_is_written_where_none_fits_the_budget(tmp_path):
    saved = advgen.evaluate(lp("linf", 0.1 / 255), *linear(count=3)).save_png(tmp_path)
    assert [(each.file, each.success) for each in saved] == [(None, False)] * 3


def test_reaching_another_class_than_the_target_is_no_success():
    model, x, _ = linear()
    model[1].bias.data[7] = -50
    result = advgen.evaluate(lp("linf", 0.1, specificity={"static": {"target": 7}}), model, x)
    assert result.success_rate == 0


def test_the_worst_case_is_taken_for_each_image():
    model, x, y = linear()
    broken = advgen.load("pgd").attack(model, x, y, eps=0.2).adversarial

    def breaking(half):
        def attack(model, some, y):
            rows = (some[:, None] == x).flatten(2).all(2).nonzero()[:, 1]
            return torch.where((rows % 2 == half).view(-1, 1, 1, 1), broken[rows], some)

        return attack

    assert advgen.evaluate(lp("linf", 0.2), model, x, y, attack=breaking(0)).robust_accuracy == 0.5
    both = advgen.evaluate(lp("linf", 0.2), model, x, y, attack=[breaking(0), breaking(1)])
    assert both.robust_accuracy == 0


def test_the_verifier_catches_twice_eps_and_accepts_eps():
    model, x, _ = linear()
    x = x / 2
    with pytest.raises(InadmissibleAttack, match="beyond eps"):
        advgen.evaluate(SPEC, model, x, attack=lambda model, x, y: x + 2 * EPS)
    result = advgen.evaluate(SPEC, model, x, attack=lambda model, x, y: x + EPS)
    assert torch.equal(result.adversarial, x + EPS)


def test_class_folders_are_matched_by_name_or_stop_the_run(tmp_path):
    model, x, y = on_grid(classes=3, count=90)
    names = ["zebra", "ant", "moth"]
    for number, (image, label) in enumerate(zip(x, y.tolist(), strict=True)):
        (tmp_path / names[label]).mkdir(exist_ok=True)
        levels = (image * 255).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(levels).save(tmp_path / names[label] / f"{number}.png")
    assert advgen.evaluate(SPEC, model, load_data(tmp_path, None, names)).clean_accuracy == 1
    with pytest.raises(InputError, match=r"about chance.*another order"):
        advgen.evaluate(SPEC, model, load_data(tmp_path))
    result = advgen.evaluate(SPEC, model, load_data(tmp_path), allow_chance=True)
    assert status(result, "clean accuracy") == "failed"


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.05), ("l2", 0.3)])
def test_a_region_leaves_the_rest_untouched_and_gets_the_whole_budget(norm, eps):
    model, x, y = linear(2)
    x = 0.25 + x / 2  # clear of the box
    spec = lp(norm, eps, input_constraint={"spatial": {"boxes": [[0, 0, 4, 4]]}})
    found = advgen.evaluate(spec, model, x, y, attack="fgsm")
    assert torch.equal(found.adversarial[:, :, 4:], x[:, :, 4:])
    assert torch.equal(found.adversarial[:, :, :, 4:], x[:, :, :, 4:])
    assert size(found.adversarial, x, norm)[~found.success].min() > 0.999 * eps


def test_same_seed_same_bytes_and_global_state_untouched():
    model, x, y = linear()
    noisy = Wrapped(model, lambda model, x: model(x + 0.01 * torch.randn_like(x)))
    state = torch.get_rng_state()
    short = SPEC | {"attack": "pgd", "parameters": {"steps": 3}}
    runs = [advgen.evaluate(short, noisy, x, y, seed=seed) for seed in (1, 1, 2)]
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(runs[0].adversarial, runs[1].adversarial)
    assert not torch.equal(runs[0].adversarial, runs[2].adversarial)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (lambda model, x: {"a": model(x), "b": model(x)}, "logits"),
        (lambda model, x: (x.flatten(1), model(x)), "any might be its scores"),
        (lambda model, x: [{"boxes": x, "labels": x, "scores": x}] * len(x), "detection model"),
        (lambda model, x: SimpleNamespace(logits=x[:, 0], pred_boxes=x), "detection model"),
        (lambda model, x: "cat", "not scores"),
    ],
)
def test_outputs_that_cannot_be_read_are_refused(output, cause):
    model, x, y = linear()
    with pytest.raises(InputError, match=cause):
        advgen.evaluate(SPEC, Wrapped(model, output), x, y)


@pytest.mark.parametrize("classes", [2, 3, 1000])
def test_any_number_of_classes(classes):
    model, x, y = linear(classes)
    assert torch.equal(~advgen.evaluate(SPEC, model, x, y).success, answer(model, x, y))


@pytest.mark.parametrize("attack", [None, "apgd"])
@pytest.mark.parametrize("case", ["one image", "none correct", "one survivor", "short shard"])
def test_shape_and_order_are_kept(case, attack):
    model, x, y = linear(2)
    exact = answer(model, x, y)
    rows = {
        "one image": [0],
        "one survivor": [*(~exact).nonzero()[:3, 0].tolist(), int(exact.nonzero()[0])],
    }.get(case, list(range(23)))
    labels = 1 - y[rows] if case == "none correct" else y[rows]
    result = advgen.evaluate(SPEC, model, x[rows], labels, attack=attack, shard_size=10)
    assert size(result.adversarial, x[rows], "linf").max() <= EPS + 1e-7
    assert torch.equal(~result.success, exact[rows] & (case != "none correct"))


@pytest.mark.parametrize("shape", [(3, 8, 32), (3, 32, 8), (1, 16, 16), (4, 7, 9)], ids=str)
def test_any_image_shape_is_attacked_and_reported(shape, tmp_path):
    model, x, y = linear(shape=shape)
    result = advgen.evaluate(lp("linf", 1 / 255), model, x, y, out=tmp_path, png=True)
    assert torch.equal(~result.success, answer(model, x, y, 1 / 255))
    assert len(list(tmp_path.glob("png/*.png"))) == len(x)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_any_mode_of_the_caller(mode, tmp_path):
    model, x, y = linear()
    with mode():
        result = advgen.evaluate(SPEC, model, x.clone(), y.clone(), sweep=2, out=tmp_path, png=True)
        success = result.success
    assert torch.equal(~success, answer(model, x, y))


@pytest.mark.parametrize("device", DEVICES)
def test_labels_may_be_on_another_device(device):
    model, x, y = linear()
    exact = answer(model, x, y)
    assert torch.equal(~advgen.evaluate(SPEC, model.to(device), x, y).success, exact)


def test_void_leaves_the_loss_and_the_metrics():
    model, x, y = pixelwise()
    exact, void = answer(model, x, y), y.clone()
    void[0], void[1:, :5] = 255, 255
    result = advgen.evaluate(SPEC, model, x, void)
    assert result.robust_accuracy == pytest.approx(exact[void != 255].float().mean().item())
    assert torch.equal(result.adversarial[0], x[0])
    assert result.to_dict()["per_image"]["robust_accuracy"][0] is None


def test_small_logits_are_upsampled():
    model, x, _ = pixelwise()
    quarter = Wrapped(model, lambda model, x: nn.functional.avg_pool2d(model(x), 4))

    def labels(images):
        return nn.functional.interpolate(quarter(images), x.shape[2:], mode="bilinear").argmax(1)

    result = advgen.evaluate(lp("linf", 0.05), quarter, x, labels(x))
    kept = (labels(result.adversarial) == labels(x)).float().mean().item()
    assert result.robust_accuracy == pytest.approx(kept)
    assert kept < 0.8 < result.clean_accuracy == 1


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("CUDA out of memory.")]
)
def test_the_batch_shrinks_when_memory_runs_out(error):
    def small_memory(model, x):
        if len(x) > 3:
            raise error
        return model(x)

    model, x, y = linear(count=16)
    result = advgen.evaluate(SPEC, Wrapped(model, small_memory), x, y)
    assert torch.equal(~result.success, answer(model, x, y))


def test_an_image_without_a_starting_point_gets_its_own_status():
    model, x, _ = linear(2, count=6)
    spec = lp("l2", "min", model_knowledge="label-only", passes=300)
    spec |= {"specificity": {"static": {"target": [2, 0, 0, 1, 1, 1]}}}
    result = advgen.evaluate(spec, lambda x: model(x).argmax(1), x)
    statuses = result.to_dict()["per_image"]["status"]
    assert statuses[0] == "no start"
    assert set(statuses[1:]) == {"broken", "met when clean"}
