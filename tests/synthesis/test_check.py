"""Reading specs, and the taxonomy's rules."""

import codecs
import itertools
import json
import re

import numpy
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import advgen
from advgen.ontology.taxonomy import dimensions, options, rules

SPEC = """\
task: segmentation
specificity: {dynamic-target: {remove: [9]}}
scope: universal
imperceptibility: {lp: {norm: linf, eps: 10/255}}
model-knowledge: white-box
data-knowledge: training-data
input-constraint: digital
optimization: first-order
"""
NINE = [name for name in dimensions() if name != "task"]
option_sets = st.sets(st.sampled_from([o for o in options() if not o.startswith("task.")]))


def as_spec(ids):
    return {d: [o.split(".")[1] for o in sorted(ids) if o.startswith(f"{d}.")] for d in NINE}


def contradicts(spec):
    """The taxonomy's logic, written out a second time."""
    knows, basis = set(spec["model-knowledge"]), set(spec["data-basis"])
    return any(
        [
            "white-box" in knows and len(knows) > 1,
            "full-black-box" in knows and (len(knows) > 1 or "victim-model" in spec["model-basis"]),
            {"output-transparent", "label-only"} <= knows,
            "training-data" in basis and spec["data-knowledge"] == ["surrogate-data"],
            "no-data" in basis and len(basis) > 1,
            {"digital", "physical"} <= set(spec["input-constraint"]),
        ]
    )


def messages(spec):
    return "\n".join(map(str, advgen.check(spec).errors))


def test_the_taxonomy_is_the_papers():
    assert [len(dimensions()[name].options) for name in NINE] == [4, 3, 4, 5, 2, 3, 2, 3, 3]
    assert dimensions()["scope"].group == ("threat model", "goals")
    for option in options().values():
        assert option.definition
        assert (option.section is None) == (option.dimension == "task")
    assert all(rule.reason and rule.given and rule.against for rule in rules())


def test_every_pair_of_options():
    for pair in itertools.combinations((o for o in options() if not o.startswith("task.")), 2):
        assert advgen.check(as_spec(pair)).valid != contradicts(as_spec(pair)), pair


@settings(derandomize=True, deadline=None, max_examples=60)
@given(option_sets)
def test_following_the_fixes_mends_any_spec(ids):
    spec = as_spec(ids)
    errors = advgen.check(spec).errors
    assert bool(errors) == contradicts(spec)
    while errors:
        match errors[0].fix.split():
            case ["remove", option, "from", dimension]:
                spec[dimension].remove(option)
            case ["change", dimension, "to", option]:
                spec[dimension] = [option]
            case ["add", option, "to", dimension]:
                spec[dimension].append(option)
        errors, before = advgen.check(spec).errors, errors
        assert len(errors) < len(before)


def test_all_mistakes_come_at_once_with_their_lines():
    text = """\
scope: univrsal
model-knowledge: [white-box, label-only]
imperceptibility: {lp: {norm: linf, eps: 8}}
colour: red
scope: individual
Input Constraint: [digital, physical]
input_constraint: spatial
"""
    errors = advgen.check(text).errors
    assert [each.line for each in errors] == [1, 2, 3, 4, 5, 6, 7]
    expected = ["mean universal?", "Fix: remove", "8/255", "unknown key", "duplicate", "Fix", "dup"]
    assert all(part in str(error) for part, error in zip(expected, errors, strict=True))


def test_odd_combinations_are_only_warnings():
    verdict = advgen.check({"model-knowledge": "white-box", "model-basis": "surrogate-model"})
    assert verdict.valid
    assert [each.rule for each in verdict.warnings] == ["surrogate-despite-white-box"]
    assert not advgen.check(SPEC).warnings


def test_the_papers_spellings():
    typed = {
        "Specificity": "Non-targeted",
        "Perturbation Scope": "Universal Scope",
        "Model_Knowledge": "(Full) Black-box",
        "Optimization Method": "Evolution & Random Sampling",
        "imperceptibility": {"Lp-based": {"Norm": "L∞", "EPS": "8 / 255"}},
    }
    assert advgen.check(typed).spec.to_dict() == {
        "specificity": "untargeted",
        "scope": "universal",
        "imperceptibility": {"lp": {"eps": "8/255", "norm": "linf"}},
        "model-knowledge": "full-black-box",
        "optimization": "evolution-sampling",
    }


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + SPEC.encode(),
        SPEC.replace("\n", "\r\n").encode(),
        SPEC.encode("utf-16"),
        SPEC.upper().encode(),
        f"# a title\n---\n\n{SPEC}\n\n".encode(),
        SPEC.replace("[9]", "09").encode(),
        json.dumps(yaml.safe_load(SPEC), indent="\t").encode(),
        SPEC.replace(": ", ":\xa0").encode(),
        SPEC.replace("[9]", "[9.0]").replace("universal", "\uff55niversal").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "capitals", "comment", "zero", "json", "no-break", "spellings"],
)
def test_files_as_people_save_them(content, tmp_path):
    (tmp_path / "spec").write_bytes(content)
    verdict = advgen.check(tmp_path / "spec")
    assert verdict.valid
    assert verdict.spec.to_dict() == advgen.check(SPEC).spec.to_dict()


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{b}: &{b} [{','.join([f'*{a}'] * 9)}]\n" for a, b in itertools.pairwise("abcdefghij")
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "at most 100,000 values"),
        ("a: &a [*a]\n", "at most"),
        ("a: " + "[" * 100 + "\n", "nest at most"),
        ("a: " + "x" * 2_000_000, "at most 1,000,000 bytes"),
        ("scope: !!python/name:os.system ''\n", "not valid YAML"),
        ("scope: [universal\n", "not valid YAML"),
        ("```yaml\nscope: universal\n```\n", "line 1: not valid YAML or JSON. Fix: remove the"),
        ("scope:\n\t- universal\n", "line 2: not valid YAML or JSON. Fix: indent with spaces"),
        (
            '{\n\t// mine\n\t"scope": "universal"\n}',
            "line 2: not valid YAML or JSON. Fix: a comment",
        ),
        (" \n", "the spec is empty"),
        ("specificity: {dynamic-target: {remove: [1.5]}}\n", "a class is an index"),
        ("- scope\n", "a spec is a mapping"),
        ("model-knowledge: black-box\n", "label-only or full-black-box"),
        ("passes: 0\n", "greater than 0"),
        ("passes: yes\n", "expected a number"),
        ("imperceptibility: {lp: {eps: .nan}}\n", "expected a number"),
        ("imperceptibility: {lp: {eps: 8/0}}\n", "not a number"),
        ("imperceptibility: {lp: 0.03}\n", "takes a mapping"),
        ("imperceptibility: {lp: {norm: l0, eps: 0.5}}\n", "whole number"),
        ("specificity: {dynamic-target: {remove: []}}\n", "at least 1"),
        ("attack: pdg\n", "did you mean pgd"),
        ("blocks: {loss: margn}\n", "did you mean margin"),
        ("attack: pgd\nparameters: {steps: 0}\n", "greater than 0"),
        ("attack: pgd\nparameters: {eps: 1}\n", "belongs to the threat model"),
        ("attack: pgd\nmodel-knowledge: label-only\n", "needs gradients"),
    ],
    ids=lambda each: each[:30],
)
def test_bad_input_names_its_cause(text, cause):
    assert cause in messages(text)


def test_a_file_of_other_data_gets_a_short_answer():
    assert len(advgen.check({f"key{n}": n for n in range(10_000)}).errors) == 50


def test_a_label_map_travels_inside_the_spec(tmp_path):
    labels = numpy.arange(12, dtype="uint8").reshape(3, 4)
    Image.fromarray(labels).save(tmp_path / "map.png")
    (tmp_path / "spec.yaml").write_text("specificity: {static-target: {target: map.png}}")
    stored = json.dumps(advgen.check(tmp_path / "spec.yaml").spec.to_dict())
    target = advgen.check(stored).spec.values("specificity.static-target")["target"]
    assert (target.array() == labels).all()


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["lp", "eps", "norm", "static", "target", "spatial", "boxes", "loss", "pgd"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(inner.filter(lambda k: isinstance(k, str)), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.dictionaries(
        st.sampled_from([*dimensions(), "passes", "attack", "blocks", "parameters"]),
        anything,
        max_size=3,
    )
)
def test_any_data_gets_a_verdict_and_a_valid_spec_reads_back(spec):
    verdict = advgen.check(spec)
    if verdict.valid:
        assert advgen.check(verdict.spec.to_dict()).spec.to_dict() == verdict.spec.to_dict()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"imperceptibility:\n  lp:\n    eps:\n", "line 3: lp eps has no value"),
        (b"model-knowledge: {query-limited: {queries: }}", "queries has no value"),
        (b"task: {classification: {class-names: [no, yes]}}", "False, not as text; put it in"),
        ("scope: universal\n# caf\xe9\n".encode("cp1252"), "line 2: .*save the file as UTF-8"),
    ],
)
def test_slip_is_named_with_its_fix(tmp_path, content, message):
    (tmp_path / "spec.yaml").write_bytes(content)
    assert re.search(message, str(advgen.check(tmp_path / "spec.yaml").errors[0]))


def test_blank_option_and_null_parameter_stay_open():
    for text in "imperceptibility:\n  lp:\n", "imperceptibility: {lp: {eps: null}}":
        verdict = advgen.check(text)
        assert verdict.valid and verdict.spec.to_dict() == {"imperceptibility": "lp"}
