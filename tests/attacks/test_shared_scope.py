"""Universal, contextual and data-free perturbations."""

import pytest
import torch
from oracles import Counter, linear, lp, pixelwise, robust, seeded

import advgen


def universal(eps, steps=40, **more):
    return lp("linf", eps, **{"scope": "universal", "parameters": {"steps": steps}} | more)


def test_a_universal_target_is_exact_between_two_classes():
    model, x, y = linear(classes=2, count=96)
    spec = universal(0.03, specificity={"static-target": {"target": 1}})
    result = advgen.evaluate(spec, model, x[48:], y[48:], fit=(x[:48], y[:48]))
    assert torch.equal(result.success, ((y == 1) | ~robust(model, x, y, "linf", 0.03))[48:])
    change = result.adversarial - x[48:]
    unclipped = (x[48:] > 0.03) & (x[48:] < 0.97)
    assert ((change - result.perturbation.delta).abs()[unclipped] < 1e-6).all()


@pytest.mark.parametrize(
    ("attack", "more"),
    [("universal", {}), ("uap", {}), ("gd-uap", {}), (None, {"data_basis": "no-data"})],
)
def test_shared_attacks_beat_noise(attack, more):
    model, x, y = linear(count=128)
    result = advgen.evaluate(
        universal(0.08, 60, **more), model, x[64:], y[64:], attack, (x[:64], y[:64])
    )
    noise = seeded(0, lambda: torch.randn_like(x[:1]).sign())
    under_noise = (model((x[64:] + 0.08 * noise).clamp(0, 1)).argmax(1) == y[64:]).float().mean()
    assert result.robust_accuracy < under_noise - 0.1


def test_a_data_free_attack_never_sees_the_images():
    model, x, _ = linear(count=16)
    spec = universal(0.08, 5, data_basis="no-data")
    first, second = (
        advgen.evaluate(spec, model, images).perturbation.delta for images in (x, 1 - x)
    )
    assert torch.equal(first, second)


def test_no_image_is_both_fitted_and_scored():
    model, x, y = linear(count=20)
    overlapping = advgen.evaluate(universal(0.05, 3), model, x[:10], y[:10], fit=(x[5:], y[5:]))
    assert len(overlapping.queries) == 10
    for fit in None, (x, y):
        result = advgen.evaluate(universal(0.05, 3), model, x, y, fit=fit)
        assert len(result.queries) == result.scored.sum() == result.to_dict()["images"] == 10
        right = model(result.adversarial).argmax(1) == y
        assert result.robust_accuracy == pytest.approx(right[result.scored].float().mean().item())


@pytest.mark.parametrize("context", [{"classes": [0]}, {"tag": "Rain"}])
def test_a_context_is_scored_inside_and_outside(context):
    model, x, y = linear(classes=2, count=96)
    tags = ["dry" if label else "rain" for label in y]
    spec = universal(0.1, scope={"contextual": context})
    result = advgen.evaluate(
        spec, model, x[48:], y[48:], fit=(x[:48], y[:48], tags[:48]), tags=tags[48:]
    )
    assert len(result.queries) == (y[:48] == 0).sum()
    assert result.robust_accuracy < 0.2
    assert result.outside_context["robust_accuracy"] == 1


def test_removing_a_class_reports_what_the_predictions_show():
    model, x, y = pixelwise(count=16)
    label = int(y.flatten().mode().values)
    spec = universal(0.15, specificity={"dynamic-target": {"remove": [label]}})
    result = advgen.evaluate(spec, model, x[8:], y[8:], "metzen-dynamic", (x[:8], y[:8]))
    after, region = model(result.adversarial).argmax(1), y[8:] == label
    assert result.metrics["hidden"] == pytest.approx((after != label)[region].float().mean().item())
    assert result.metrics["kept"] == pytest.approx((after == y[8:])[~region].float().mean().item())
    assert result.metrics["hidden"] > 0.3


def test_a_stored_tile_applies_later_at_any_size(tmp_path):
    model, x, y = pixelwise(count=8)
    spec = universal(0.1, 5, attack="universal", blocks={"space": {"tiled": {"tile": 4}}})
    result = advgen.evaluate(spec, model, x, y)
    stored = advgen.load_perturbation(result.save(tmp_path) / "perturbation.safetensors")
    assert torch.equal(stored.apply(x), result.adversarial)
    change = stored.apply(torch.full((1, 3, 21, 30), 0.5))
    assert torch.equal(change[..., 4:, 4:], change[..., :-4, :-4])
    assert change.std() > 0


def test_images_are_streamed():
    model, x, y = linear(count=600)
    asked = []

    class Stream:
        def __len__(self):
            return len(x)

        def __getitem__(self, which):
            asked.append(x[which].numel() // x[0].numel())
            return x[which]

    counter = Counter(model)
    result = advgen.load(universal(0.05, 10)).attack(model, Stream(), y, minibatch=8, batch_size=16)
    assert max(asked) == 16
    assert result.queries.sum() == counter.forward
    assert torch.equal(result.success, model(result.apply(x)).argmax(1) != y)
