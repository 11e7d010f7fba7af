"""Which attacks fit, held against the catalogue's own labels and against the synthesizer."""

import subprocess
import sys
from itertools import islice

import pytest
from knowledge_base import own_catalogue, run, run_json

import advgen
from advgen.knowledge.catalogue.lookup import FILES, load_catalogue
from advgen.synthesizer.plan import best_plan
from advgen.synthesizer.presets import presets

LEVELS = ["full-black-box", "label-only", "output-transparent", "white-box"]


def published(spec, **more):
    return [match.name for match in advgen.query(spec, **more).published]


def test_more_knowledge_only_adds_attacks():
    found = [set(published({"model-knowledge": level})) for level in LEVELS]
    assert found[0] < found[1] < found[2] < found[3]
    first_seen = ["DI-FGSM", "Boundary Attack", "Square Attack", "PGD"]
    for level, name in enumerate(first_seen):
        assert [name in names for names in found] == [place >= level for place in range(4)]


@pytest.mark.parametrize("level", LEVELS)
def test_attacks_are_ranked_from_the_stated_knowledge_down(level):
    matches = advgen.query({"model-knowledge": level}).published
    stated = [match.fit.setting.by_dimension().get("model-knowledge", []) for match in matches]
    ranks = [max((LEVELS.index(n) for n in names if n in LEVELS), default=-1) for names in stated]
    ranks = [2 if names == ["query-limited"] else r for names, r in zip(stated, ranks, strict=True)]
    assert ranks == sorted(ranks, reverse=True)
    assert ranks[0] == LEVELS.index(level)


@pytest.mark.parametrize(
    ("spec", "name", "reason"),
    [
        ("model-knowledge: label-only", "PGD", "needs white-box knowledge"),
        ("model-knowledge: [label-only, query-limited]", "Square", "output-transparent knowledge"),
        ("model-knowledge: query-limited", "Boundary Attack", "needs no limit on queries"),
        ("model-knowledge: query-limited", "DI-FGSM", "fits"),
        ("model-knowledge: label-only", "Painted road lines attack", "does not state"),
        ("data-knowledge: surrogate-data", "Metzen static", "needs training-data knowledge"),
        ("data-basis: no-data", "UAP", "to fit on"),
        ("data-basis: no-data", "GD-UAP", "fits"),
        ("imperceptibility: {lp: {norm: l0}}", "FGSM", "norm"),
        ("imperceptibility: {attention: {measure: flow}}", "ReColorAdv", "the colour measure"),
        ("imperceptibility: [lp, attention]", "stAdv", "fits"),
        ("imperceptibility: [lp, detector]", "PGD", "no demand for detector"),
        ("imperceptibility: lp", "Adversarial Patch", "no bound"),
        ("input-constraint: physical", "PGD", "needs a digital feed"),
        ("input-constraint: spatial", "PGD", "needs the whole image"),
        ("model-basis: victim-model", "TI-FGSM", "a surrogate-model"),
        ("{task: segmentation, scope: universal}", "DeepFool", "task, and individual scope"),
    ],
)
def test_why_not(spec, name, reason):
    verdict = advgen.query(spec).why_not(name)[0]
    assert reason in verdict.reason
    assert verdict.fits == (reason == "fits")


def test_one_setting_has_to_fit_as_a_whole():
    assert "DAG" in published({"model-knowledge": "full-black-box"})
    assert "DAG" in published({"specificity": "static-target"})
    assert "DAG" not in published({"model-knowledge": "full-black-box", "specificity": "static"})


def test_every_attack_is_listed_or_left_out_with_a_reason():
    answer = advgen.query({"model-knowledge": "label-only", "scope": "individual"})
    listed = [each.name for each in [*answer.published, *answer.generable, *answer.left_out]]
    everything = [*(entry.name for entry in load_catalogue()), *presets()]
    assert sorted(name for name in listed if name != "composed") == sorted(everything)
    assert all(each.reason and not each.fits for each in answer.left_out)
    assert {len(match.needs) for match in answer.near_misses} == {1}


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"model-knowledge": "label-only", "imperceptibility": {"lp": {"norm": "l0"}}},
        {"task": "segmentation", "specificity": "confusing-target", "scope": "contextual"},
        {"model-knowledge": "full-black-box", "input-constraint": ["physical", "spatial"]},
        {"imperceptibility": {"lp": {"norm": "l2", "eps": "min"}}, "passes": 100},
        {"scope": "universal", "input-constraint": "spatial"},
    ],
)
def test_generable_is_exactly_what_the_synthesizer_plans(spec):
    def planned(name):
        try:
            return best_plan(spec | ({"attack": name} if name else {})).name
        except advgen.SpecError:
            return None

    generable = advgen.query(spec).generable
    assert {each.name for each in generable} == set(map(planned, [None, *presets()])) - {None}
    assert planned(None) in (None, *(each.name for each in generable[:1]))
    for each in generable[:2]:
        assert best_plan(each.spec).name == each.name


def test_gaps_are_valid_uncovered_and_generable():
    gaps = list(islice(advgen.query({"task": "segmentation"}).gaps(), 0, 40, 8))
    assert len(gaps) == 5
    for gap in gaps:
        verdict = advgen.check(gap.spec)
        assert verdict.valid and not verdict.warnings
        assert gap.spec["task"] == "segmentation"
        assert published(gap.spec) == []
        assert best_plan(gap.spec).name == gap.attack
    assert "def attack(" in advgen.generate(gaps[-1].spec)


def test_tasks_and_domains_of_papers():
    answer = advgen.query({"task": "segmentation"}, task="detection", domain="driving")
    assert {(m.fit.setting.task, m.entry.domain) for m in answer.published} == {
        ("detection", "driving")
    }
    assert answer.generable == []


def test_flags_replace_the_spec_and_agree_with_python():
    spec = "{scope: universal, imperceptibility: {lp: {norm: linf, eps: 0.5}}}"
    flags = ["--scope", "individual", "--norm", "L2", "--model-knowledge", "label-only"]
    found = run_json("query", spec, *flags, "--model-knowledge", "query-limited")
    assert found["spec"] == {
        "scope": "individual",
        "imperceptibility": {"lp": {"norm": "l2", "eps": 0.5}},
        "model-knowledge": ["label-only", "query-limited"],
    }
    assert [each["name"] for each in found["published"]] == published(found["spec"])
    assert "HopSkipJump" in run("query", *flags, "--limit", "0").stdout


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--model-knowledge", "white-box,label-only"], 1, "contradicts"),
        (["--model-knowledge", "label-only", "--why-not", "pgd"], 1, "white-box"),
        (["--task", "depth", "--model-knowledge", "label-only", "--norm", "l1"], 1, "near"),
        (["--why-not", "pgd"], 0, "fits"),
        (["--gaps", "--limit", "2"], 0, "nearest"),
        (["--bibtex", "--limit", "1"], 0, "@misc"),
        (["--scope", "universl"], 2, "did you mean universal"),
        (["--norm", "l3"], 2, "unknown norm"),
        (["--why-not", "deepfol"], 2, "did you mean DeepFool"),
        (["--domain", "drivng"], 2, "did you mean driving"),
        (["--gaps", "--bibtex"], 2, "only one of them"),
        (["--schema", "--scope", "universal"], 2, "takes no threat model"),
        (["--export", "xml"], 2, "unknown format"),
        (["missing.yaml"], 2, "cannot read"),
        (["--catalogue", "missing.ttl"], 2, "cannot read"),
    ],
)
def test_exit_codes(arguments, code, words):
    assert words.lower() in run("query", *arguments, code=code).output.lower()
    assert words in str(run_json("query", *arguments, code=code))


def test_three_times_the_catalogue_gives_three_times_the_answers(tmp_path):
    text = "".join(path.read_text(encoding="utf-8") for path in FILES)
    copies = "".join(text.replace("\nattack:", f"\nattack:copy{n}-") for n in range(2))
    spec = {"model-knowledge": "label-only", "scope": "individual"}
    more = published(spec, catalogues=own_catalogue(tmp_path, copies))
    assert sorted(more) == sorted(3 * published(spec))


def test_query_and_classify_import_no_torch():
    script = (
        "import sys; from advgen.cli import app\n"
        "for verb in ['classify', 'pgd'], ['query']: app(verb, standalone_mode=False)\n"
        "assert not {'torch', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
