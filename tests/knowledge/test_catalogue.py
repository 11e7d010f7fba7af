"""The catalogue, and the graph as a whole."""

import re

import jsonschema
import pytest
import rdflib
from knowledge_base import ENTRY, own_catalogue, run, run_json

import advgen
from advgen.knowledge.catalogue.entries import CatalogueError
from advgen.knowledge.catalogue.lookup import load_catalogue, look_up
from advgen.knowledge.graph.exports import whole_graph
from advgen.ontology.taxonomy import options
from advgen.synthesizer.presets import presets


def test_catalogue_covers_every_option_and_cites_every_entry():
    entries = load_catalogue()
    settings = [setting for entry in entries for setting in entry.settings]
    used = {each for setting in settings for each in (*setting.options, f"task.{setting.task}")}
    assert len(entries) >= 150
    assert used >= options().keys()
    assert all(entry.url for entry in entries)


def test_every_name_alias_and_id_leads_to_its_entry():
    entries = load_catalogue()
    for entry in entries:
        assert look_up(entry.name, entries) == [entry]
        for name in [*entry.aliases, entry.url]:
            assert entry in look_up(name, entries), name


def test_own_entries_are_queried_classified_and_exported(tmp_path):
    path = own_catalogue(tmp_path)
    spec = {"scope": "universal", "model-knowledge": "label-only"}
    assert "Nightjar" in [each.name for each in advgen.query(spec, catalogues=path).published]
    assert run_json("classify", "nj 1", "--catalogue", path)["options"]["scope"] == ["universal"]
    assert advgen.sparql('ASK { ?a ag:name "Nightjar" }', [path]) is True
    path.write_text(path.read_text().replace("universal", "individual"))
    assert advgen.classify("Nightjar", catalogues=path).options["scope"] == ["individual"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label-only", "label-only, ag:model-knowledge.white-box", "ours: .*contradicts"),
        ("scope.universal", "scope.universl", "did you mean universal"),
        ("ag:scope.universal", "ag:universal", "DIMENSION.OPTION"),
        ("ag:option", "ag:optoin", "did you mean option"),
        ('"classification"', '"clasification"', "did you mean classification"),
        ('"l2"', '"l3"', "unknown norm"),
        (" ag:imperceptibility.lp,", "", "l2 goes with"),
        ("2031", '"soon"', "not a valid year"),
        ("2031", '2031 ; ag:arxiv "javascript:alert(1)"', "not a valid arxiv"),
        ('"Nightjar"', '"Nightjar", "Owl"', "2 values for name"),
        ('ag:summary "Glows." ;', "", "lacks summary"),
        ("a ag:PublishedAttack ;", "", "lacks `a ag:PublishedAttack`"),
        ("attack:ours", "attack:pgd", "id pgd already"),
        ("] .", "", "as Turtle"),
        ('"Glows."', '"Glöws." oops', "as Turtle: line 6: .*, at 'oops ;'"),
        (ENTRY, "", "holds no"),
    ],
    ids=lambda text: text[:25],
)
def test_wrong_entry_is_refused_with_its_cause(tmp_path, old, new, message):
    with pytest.raises(CatalogueError, match=message):
        load_catalogue(own_catalogue(tmp_path, ENTRY.replace(old, new)))


def test_catalogue_may_be_utf_16_but_no_legacy_encoding(tmp_path):
    path = own_catalogue(tmp_path, ENTRY.replace("Example", "Müller"))
    text = path.read_text(encoding="utf-8")
    path.write_text(text, encoding="utf-16")
    assert load_catalogue(path)[-1].authors[0] == "Ada Müller"
    path.write_text(text, encoding="cp1252")
    with pytest.raises(CatalogueError, match="save it as UTF-8"):
        load_catalogue(path)


def without_blank_names(graph):
    """Exact for a graph whose blank nodes hold no blank nodes, and far faster than isomorphism."""

    def spelt(term):
        is_blank = isinstance(term, rdflib.BNode)
        return frozenset(graph.predicate_objects(term)) if is_blank else term

    return {(spelt(subject), predicate, spelt(value)) for subject, predicate, value in graph}


@pytest.mark.parametrize("format", ["turtle", "json-ld"])
def test_export_reloads_as_the_same_graph(format):
    reloaded = rdflib.Graph().parse(data=run("query", "--export", format).stdout, format=format)
    original = whole_graph()
    assert len(reloaded) == len(original)
    assert without_blank_names(reloaded) == without_blank_names(original)


def test_bibtex_has_one_record_a_paper_and_keeps_text_as_text(tmp_path):
    path = own_catalogue(tmp_path, ENTRY.replace("Fooling", r"90% }\\input{x} &"))
    text = advgen.query({"scope": "universal"}, catalogues=path).bibtex()
    assert text.count("eprint = {1704.05712}") == 1
    assert r"90\% \textbraceright{}\textbackslash{}input" in text
    assert text.count("{") == text.count("}")
    keys = re.findall(r"^@misc\{(.*),", text, re.MULTILINE)
    assert len(keys) == len(set(keys)) > 10


def test_frameworks_give_techniques_and_their_mitigations():
    found = advgen.frameworks({"model-knowledge": "label-only", "input-constraint": "physical"})
    techniques = {each.id: each.because for each in found.techniques}
    assert techniques["AML.T0041"] == ["input-constraint.physical"]
    assert {"AML.T0040", "AML.T0043.001", "NISTAML.025"} <= techniques.keys()
    assert "AML.T0044" not in techniques
    assert {each.id: each.because for each in found.mitigations}["AML.M0009"] == ["AML.T0041"]
    assert "AML.T0044" in run("query", "pgd", "--frameworks").stdout


def test_schema_accepts_valid_specs_and_rejects_mistakes():
    schema = run_json("query", "--schema")
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    good = [
        {"specificity": {"dynamic-target": {"remove": 9}}, "scope": ["universal"], "passes": 9},
        {"imperceptibility": [{"lp": {"norm": "linf", "eps": "10/255"}}, "detector"]},
        {"imperceptibility": {"lp": {"eps": "min"}, "output": None}},
        {"task": {"segmentation": {"class-names": ["sky"]}}},
        {"specificity": {"confusing-target": {"shift": 3}}},
        {"input-constraint": {"spatial": {"boxes": [0, 0, 4, 4]}}},
        *({"attack": name, **preset.spec} for name, preset in presets().items()),
    ]
    bad = [
        {"scoop": "universal"},
        {"scope": "global"},
        {"imperceptibility": {"lp": {"norm": "l3"}}},
        {"imperceptibility": {"lp": {"eps": -1}}},
        {"imperceptibility": {"lp": {"radius": 1}}},
        {"attack": "no-such-attack"},
    ]
    assert [spec for spec in good if not is_valid(spec)] == []
    assert [spec for spec in bad if is_valid(spec) or advgen.check(spec).valid] == []
