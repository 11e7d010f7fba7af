"""Every pin takes effect or is refused, for every preset."""

import copy

import pytest
import torch
from oracles import Wrapped, linear, lp, pixelwise

import advgen
from advgen.synthesizer.plan import best_plan
from advgen.synthesizer.presets import presets

# With `way` it pulls in either direction, so any search that reads it must differ.
OPPOSITES = """
from advgen.templates.blocks.losses import margin


def push(scores, rows, *, way: float = 1.0):
    return way * margin(scores, rows) + 0.1 * scores[:, 0]
"""
ENTRY = """
<urn:x:push> <urn:advgen:role> <urn:advgen:role:loss> ; <urn:advgen:definition> "push.py:push" ;
    <urn:advgen:provides> <urn:advgen:capability:zero-on-boundary> .
"""
IGNORE_THE_LOSS = {
    *("multistart", "race", "race-quick", "race-thorough", "deepfool", "fab", "gd-uap"),
    *("rays", "sparse-walk", "reweighted-walk", "corner-walk", "cgba", "hopskipjump", "boundary"),
}


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    (folder / "push.py").write_text(OPPOSITES)
    (folder / "push.ttl").write_text(ENTRY)
    return [folder / "push.ttl"]


def shown_images(attack, plan, **arguments):
    """All that the attack shows to the model."""
    model, x, y = (pixelwise if plan.provides("segmentation") else linear)(count=4)
    shown = []
    watched = Wrapped(model, lambda model, x: shown.append(x.detach().flatten()) or model(x))
    inputs = {"surrogate": copy.deepcopy(model)} if plan.provides("prior") else {}
    attack(watched, x, y, **inputs, **arguments)
    return torch.cat(shown)


@pytest.mark.parametrize("name", presets())
def test_a_pinned_loss_steers_the_search_or_is_refused(name, extension):
    plan = best_plan(name)
    spec = {"attack": name, "passes": 150, "blocks": {"loss": "push"}}
    if name in IGNORE_THE_LOSS:
        with pytest.raises(advgen.SpecError, match=r"the loss push is pinned, but .* not use it"):
            advgen.generate(spec, extension)
        return
    spec |= lp("linf", 1e-3) if name.startswith("linear-probe") and "min" not in name else {}
    spec |= {"parameters": {"population": 4}} if name == "one-pixel" else {}
    spec |= {"imperceptibility": {"attention": {"eps": 0.01}}} if "rotation" in name else {}
    attack = advgen.load(spec, extension).attack
    forth, back = (shown_images(attack, plan, way=way) for way in (1.0, -1.0))
    assert not torch.equal(forth, back)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"attack": "race", "passes": 50, "parameters": {"effort": 9}}, "`effort`.*`passes`"),
        ({"attack": "rival-hopping", "passes": 50, "parameters": {"steps": 9}}, "`steps`"),
        ({"attack": "metzen-dynamic", "parameters": {"focus": 0.9}}, "no effect with pooled"),
        ({"attack": "universal", "parameters": {"fooling-rate": 0.5}}, "no effect with keep-last"),
        ({"attack": "square", "blocks": {"start": "random-start"}}, "uses none"),
        (
            {"attack": "linear-probe-only", "blocks": {"loss": "margin"}} | lp("l2", "min"),
            "leap-to-boundary does not use it",
        ),
        (
            {"blocks": {"optimizer": {"with-loss": {"loss": "margin"}}, "loss": "hellinger"}},
            "with-loss does not use it",
        ),
        (
            {"blocks": {"optimizer": {"descend": {"start": "warm-start"}}, "start": "clean-start"}},
            "another pin takes its place",
        ),
        (
            {"blocks": {"optimizer": {"descend": {"steps": 3}}}, "parameters": {"steps": 4}},
            "keep one",
        ),
        (
            {"attack": "eot", "blocks": {"objective": {"any-viewpoint": {"view-rotation": 1}}}},
            "the threat model sets it to 10",
        ),
    ],
)
def test_a_pin_without_effect_is_refused(spec, words):
    with pytest.raises(advgen.SpecError, match=words):
        advgen.generate(spec)


def test_pinned_steps_hold_under_a_query_limit():
    model, x, y = linear(count=2)
    pins = {"optimizer": {"random-search": {"steps": 7}}}
    spec = lp("linf", 1e-5, attack="square", model_knowledge="query-limited", blocks=pins)
    assert advgen.load(spec).attack(model, x, y).queries.tolist() == [8, 8]


@pytest.mark.parametrize("name", ["cw-l2", "ead"])
def test_a_penalty_search_starts_from_the_pinned_penalty(name):
    attack, plan = advgen.load({"attack": name, "passes": 90}).attack, best_plan(name)
    light, heavy = (shown_images(attack, plan, penalty=each) for each in (1.0, 50.0))
    assert not torch.equal(light, heavy)


@pytest.mark.parametrize("level", ["quick", "thorough"])
@pytest.mark.parametrize("more", [{}, {"passes": 50}, {"parameters": {"steps": 5}}], ids=str)
def test_a_level_adds_no_pin_that_would_be_refused(level, more):
    assert best_plan(lp("l2", "min", attack=level) | more).name == "rival-hopping"
