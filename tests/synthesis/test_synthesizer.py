"""Resolving, linking and rendering."""

import ast
import itertools
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import linear, lp, robust

import advgen
from advgen.synthesizer import showcase
from advgen.synthesizer.definitions import BLOCKS_FOLDER, Definition, source_file
from advgen.synthesizer.explaining import explain, outline
from advgen.synthesizer.library import load_library
from advgen.synthesizer.plan import best_plan
from advgen.synthesizer.signatures import INPUTS
from advgen.synthesizer.source.expressions import layout, literal, prose
from advgen.synthesizer.source.header import BANNER

EXTENSION = Path(__file__).parents[2] / "examples" / "new_measure" / "runner_up.ttl"


def blocks_of(spec):
    return [choice.block.name for choice in best_plan(spec).choices()]


@pytest.mark.parametrize("optimizer", ["descend", "auto-descend", "random-search"])
def test_a_measure_from_outside_runs_with_any_optimiser(optimizer):
    model, x, y = linear(classes=2)
    spec = lp("linf", 0.024, blocks={"loss": "lead-over-best", "optimizer": optimizer})
    result = advgen.evaluate(spec, model, x, y, extensions=[EXTENSION])
    assert "def lead_over_best" in result.source
    exact = robust(model, x, y, "linf", 0.024).float().mean()
    assert exact <= result.robust_accuracy <= exact + 0.02


def test_a_distance_from_outside_is_the_bound_and_the_penalty(tmp_path):
    (tmp_path / "red.py").write_text(
        "from torch import Tensor\n"
        "from advgen.templates.blocks.constraints.norms import Linf\n"
        "from advgen.templates.blocks.rows import Ball\n\n\n"
        "class RedOnly(Linf):\n"
        "    def project(self, delta: Tensor, ball: Ball) -> Tensor:\n"
        "        return super().project(delta * delta.new_tensor([1, 0, 0]).view(3, 1, 1), ball)\n"
    )
    (tmp_path / "red.ttl").write_text(
        "<urn:x:red> <urn:advgen:role> <urn:advgen:role:distance> ;"
        ' <urn:advgen:definition> "red.py:RedOnly" .'
    )
    model, x, y = linear()
    for attack in "pgd", "apgd":
        spec = lp("linf", 0.1, attack=attack, blocks={"distance": "red"})
        result = advgen.load(spec, [tmp_path / "red.ttl"]).attack(model, x, y)
        assert result.success.any()
        assert torch.equal(result.adversarial[:, 1:], x[:, 1:])


def test_an_extension_is_read_but_not_run_and_must_stand_alone(tmp_path):
    (tmp_path / "bad.py").write_text(
        "import numpy\nraise SystemExit\n\n\ndef bad(scores, rows):\n    return numpy.sum(scores)\n"
    )
    (tmp_path / "bad.ttl").write_text(
        EXTENSION.read_text().replace("runner_up.py:lead_over_best", "bad.py:bad")
    )
    with pytest.raises(advgen.SpecError, match="takes numpy from numpy"):
        advgen.generate({"blocks": {"loss": "lead-over-best"}}, [tmp_path / "bad.ttl"])


def test_swapping_one_block_keeps_the_rest():
    before, after = (
        blocks_of("mi-fgsm"),
        blocks_of({"attack": "mi-fgsm", "blocks": {"loss": "margin"}}),
    )
    assert [(a, b) for a, b in zip(before, after, strict=True) if a != b] == [
        ("log-odds", "margin")
    ]


def test_a_pinned_wrapper_wraps_and_a_parameter_reaches_the_signature():
    spec = {"attack": "pgd", "blocks": {"optimiser": "restarts"}, "parameters": {"Steps": 7}}
    assert outline(best_plan(spec).optimizer) == "restarts(descend(random-start, backprop))"
    assert advgen.load(spec).attack.__kwdefaults__["steps"] == 7


def test_both_forms_of_the_objective():
    assert "subject to size(d) <= eps" in advgen.generate(lp("l2", 0.5, attack="pgd"))
    penalised = {"imperceptibility": {"lp": {"norm": "l2", "penalty": 0.1}}}
    assert "penalised" in blocks_of(penalised)
    assert "subject to" not in advgen.generate(penalised)


def test_plans_are_ranked_distinct_and_consistent():
    plans = list(itertools.islice(advgen.plans({"model-knowledge": "output-transparent"}), 12))
    assert len({(plan.name, outline(plan.optimizer), outline(plan.scope)) for plan in plans}) == 12
    for plan in plans:
        for choice in plan.choices():
            assert all(map(plan.provides, choice.block.requires))
            assert not any(map(plan.provides, choice.block.excludes))
        assert not plan.provides("gradients")


def test_every_block_of_a_role_gets_a_reason():
    plan = best_plan({"attack": "square", "imperceptibility": {"lp": {"norm": "l2"}}})
    decisions = {each.block: each for each in explain(plan)}
    assert {name for name, each in decisions.items() if each.chosen} == {
        c.block.name for c in plan.choices()
    }
    assert decisions["linf"].reason == "needs the Linf norm"
    assert decisions["hinge"].reason == "fits, but another is pinned"
    assert all(each.reason for each in decisions.values())


def test_what_was_filled_in_is_said():
    plan = best_plan({"model-knowledge": "query-limited", "scope": "individual"})
    assert plan.filled["model-knowledge"] == {"query-limited": {"queries": 1000}}
    assert "scope" not in plan.filled
    assert advgen.check(plan.spec).valid


def test_a_parameter_that_no_block_would_use_is_refused():
    spec = {"task": "classification", "specificity": {"confusing-target": {"shift": 3}}}
    with pytest.raises(advgen.SpecError, match="`shift` has no meaning"):
        advgen.generate(spec)


def test_a_module_holds_only_what_it_uses():
    source = advgen.generate("square")
    assert not any(word in source for word in ("autograd", "class L2", "SharedProblem"))


@pytest.mark.parametrize("name", showcase.SPECS)
def test_checked_in_modules_are_current_and_their_command_regenerates_them(name):
    stored = (showcase.FOLDER / f"{name}.py").read_text(encoding="utf-8")
    assert stored == advgen.generate(showcase.SPECS[name]), "run `make generated`"
    command = shlex.split(ast.get_docstring(ast.parse(stored), clean=False).split(BANNER)[1])
    assert advgen.generate(*command) == stored


def test_a_module_runs_as_a_script_where_advgen_cannot_be_imported(tmp_path):
    (tmp_path / "attack.py").write_text(advgen.generate(lp("linf", 0.3, attack="pgd"), script=True))
    (tmp_path / "advgen.py").write_text("raise ImportError")
    (tmp_path / "victim.py").write_text("import torch\nmake = lambda: torch.nn.Flatten()")
    x = torch.tensor([0.4, 0.5]).view(1, 2, 1, 1)
    torch.save((x, torch.tensor([1])), tmp_path / "data.pt")
    arguments = shlex.split("attack.py --model victim:make --data data.pt --out out.pt")
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
    assert torch.load(tmp_path / "out.pt").flatten().argmax() == 0


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=30).map(tuple),
)


@settings(derandomize=True, deadline=None)
@given(values, st.text())
def test_values_and_text_never_become_code(value, text):
    assert eval(layout("", literal(value)), {"math": __import__("math")}) == value
    (statement,) = ast.parse(f'"""{prose(text + chr(34) * 3)}\n"""').body
    assert isinstance(statement.value, ast.Constant)


def test_names_in_a_spec_stay_out_of_the_source():
    hostile = '"""\nimport os #'
    spec = {
        "task": {"segmentation": {"class-names": ["road", hostile]}},
        "specificity": {"dynamic-target": {"remove": [hostile]}},
        "scope": {"contextual": {"tag": hostile}},
    }
    assert "import os" not in advgen.generate(spec)
    assert advgen.load(spec).attack.__kwdefaults__["remove"] == (1,)


def test_block_files_share_one_namespace_and_parameters_are_explained():
    defined = [
        name
        for path in BLOCKS_FOLDER.rglob("*.py")
        for name, found in source_file(path).names.items()
        if isinstance(found, Definition)
    ]
    assert sorted(defined) == sorted(set(defined))
    library = load_library()
    for block in library.blocks.values():
        own = block.signature.keys() - INPUTS.keys() - {slot.name for slot in block.slots}
        assert own <= library.glossary.keys(), block.name
        assert block.summary
    assert all(len(about["comment"]) == 1 for about in library.glossary.values())
