"""The paper reader, on texts written for these tests."""

import subprocess
import sys
import time

import pytest
from knowledge_base import pdf_of

from advgen.ontology.reading import files, load_paper, read_text
from advgen.ontology.reading.cues import any_of, load_cues

OPENING = "We propose a new adversarial attack on image classifiers. "


def found(text):
    reading = read_text(text)
    assert reading.is_attack, reading.reason
    return {option for options in reading.options.values() for option in options}


EXAMPLES = {
    "specificity/untargeted": "It is a non-targeted attack.",
    "specificity/static-target": "It turns any photo into a chosen class.",
    "specificity/dynamic-target": "The noise removes all pedestrians from the prediction.",
    "specificity/confusing-target": "The noise shrinks the predicted bounding boxes.",
    "scope/individual": "We compute image-specific perturbations.",
    "scope/contextual": "The object stays adversarial from many different viewpoints.",
    "scope/universal": "The perturbation is image-agnostic.",
    "imperceptibility/lp": r"Changes are bounded in the $\ell_\infty$ norm.",
    "imperceptibility/attention": "We keep the change small under SSIM.",
    "imperceptibility/output": "The network still returns a plausible segmentation.",
    "imperceptibility/detector": "It also bypasses five adversarial example detectors.",
    "model-knowledge/white-box": "We assume full access to the model.",
    "model-knowledge/output-transparent": "It only observes the class probabilities.",
    "model-knowledge/query-limited": "It succeeds with far fewer queries.",
    "model-knowledge/label-only": "It works in the hard-label setting.",
    "model-knowledge/full-black-box": "It works without querying the victim.",
    "data-knowledge/training-data": "The adversary has access to the training set.",
    "data-knowledge/surrogate-data": "The adversary has no access to the training data.",
    "input-constraint/digital": "We test it in digital and physical settings.",
    "input-constraint/physical": "We print the result and photograph it.",
    "input-constraint/spatial": "It takes the form of a sticker.",
    "optimization/first-order": "It runs projected gradient descent.",
    "optimization/second-order": "Each step uses the Hessian.",
    "optimization/evolution-sampling": "A genetic algorithm does the search.",
    "model-basis/victim-model": "It is a white-box method.",
    "model-basis/surrogate-model": "We attack a substitute network.",
    "data-basis/training-data": "We fit the noise on the victim's training set.",
    "data-basis/surrogate-data": "We fit it on a proxy dataset.",
    "data-basis/no-data": "The objective is data-free.",
}


@pytest.mark.parametrize(("key", "sentence"), EXAMPLES.items())
def test_option_comes_with_its_sentence(key, sentence):
    dimension, option = key.split("/")
    reading = read_text(OPENING + sentence + " Code is available.")
    assert option in reading.options[dimension]
    assert reading.evidence[dimension][option] == sentence


def test_cues_are_well_formed_and_each_option_has_an_example():
    phrases = {"says", "denies", "unless", "if-anywhere", "unless-anywhere"}
    references = {"follows-from", "unless-found"}
    counts = {"sentences", "decisive", "abstract-only"}
    earlier = set()
    for dimension, options in load_cues("options").items():
        for option, cues in options.items():
            for cue in cues:
                assert set(cue) <= phrases | references | counts
                assert not any(any_of(cue[key]).search("") for key in phrases & set(cue))
                assert all(set(cue[key]) <= earlier for key in references & set(cue))
            earlier.add(f"{dimension}/{option}")
    assert earlier == set(EXAMPLES)


def test_silent_dimensions_are_left_out():
    reading = read_text(OPENING + "It is fast and simple.")
    assert reading.is_attack
    assert (reading.options, reading.norms) == ({}, [])


@pytest.mark.parametrize(
    "sentence",
    [
        "Unlike white-box attacks, ours is decision-based.",
        "Unlike universal, physical or white-box attacks, we use a decision-based search.",
        "While earlier attacks print patches, the new one is decision-based.",
        "Our decision-based method doesn't need a surrogate model or gradient information.",
        "Our decision-based method needs no white-box access, surrogate model, or Hessian.",
        "We are decision-based, whereas most attacks need white-box access.",
        "Our decision-based method outperforms white-box and transfer-based attacks.",
        "We use a decision-based search rather than gradient descent.",
        "Prior work uses physical patches. They are universal perturbations. We use hard labels.",
        "Doe et al. [3] use a genetic algorithm. We use hard labels.",
        "It is not only fast but decision-based. Future work will study physical patches.",
    ],
)
def test_negation_and_other_work_do_not_count(sentence):
    assert found(OPENING + sentence) == {"label-only", "victim-model"}


def test_background_does_not_count():
    assert found("Printed patches are a physical threat. " + OPENING) == set()


def test_words_that_start_like_a_negation_are_kept():
    assert "universal" in found("We propose a novel universal adversarial perturbation.")


def test_transfer_is_full_black_box_only_without_queries():
    transfer = OPENING + "We improve the transferability from a surrogate model. "
    assert found(transfer) == {"full-black-box", "surrogate-model"}
    assert found(transfer + "This makes it query-efficient.") == {
        "query-limited",
        "victim-model",
        "surrogate-model",
    }
    assert found(OPENING + "The examples also transfer to other networks.") == set()


def test_task_and_norms():
    reading = read_text(
        "Image classifiers fall to L1 attacks. We propose an adversarial attack on semantic "
        r"segmentation under $L_{2}$ and ℓ∞ bounds, but not $\ell_0$."  # noqa: RUF001
    )
    assert (reading.task, reading.norms) == ("segmentation", ["l2", "linf"])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("We propose a simple defense against white-box adversarial attacks.", "defence"),
        ("We train a small network to detect adversarial examples in images.", "detects"),
        ("This survey covers adversarial attacks on image classifiers.", "survey"),
        ("We propose a backdoor attack whose trigger is an adversarial patch.", "training"),
        ("We propose a membership inference attack based on adversarial noise.", "privacy"),
        ("We propose an adversarial attack on speech recognition from audio.", "other than images"),
        ("We train a generative adversarial network to paint landscapes.", "does not mention"),
        ("Adversarial attacks are popular. We study weight decay.", "No sentence"),
    ],
)
def test_other_papers_are_turned_down_with_a_reason(text, reason):
    reading = read_text(text)
    assert not reading.is_attack
    assert reason in reading.reason
    assert reading.options == {}


def test_breaking_a_defence_is_an_attack():
    assert read_text("We propose an adversarial attack that breaks a recent defense.").is_attack


SECTIONS = [
    ("Introduction", "Many people print physical patches. We study a simpler question."),
    ("Related Work", "We note that universal perturbations exist."),
    ("Gradients", "We describe how PGD works."),
    ("Method", "Our search is a gen-\netic algorithm. We only see the final decision."),
    ("Baselines", "We run a white-box attack."),
    ("Results", "We compare with a score-based attack. Our attack is untargeted."),
    ("References", "1. We Print Stickers\nWe use Hessians to attack."),
]


@pytest.mark.parametrize(
    "prefixes",
    [
        ["## ", "## ", "### ", "## ", "## ", "## ", "## "],
        ["1 ", "2 ", "2.1 ", "3 ", "4 ", "5 ", ""],
        ["I. ", "II. ", "A. ", "III. ", "IV. ", "V. ", ""],
    ],
)
def test_whole_paper_leaks_nothing_from_other_work(prefixes):
    body = "\n".join(
        f"{prefix}{title}\n{text}" for prefix, (title, text) in zip(prefixes, SECTIONS, strict=True)
    )
    paper = f"# Beyond Prior Attacks\nA. Author\n\nAbstract\n{OPENING}\n{body}"
    assert found(paper) == {"evolution-sampling", "label-only", "victim-model", "untargeted"}


def test_numbered_list_does_not_end_related_work():
    paper = f"{OPENING}\n1 Introduction\nHello.\n2 Related Work\n1. Patches\nWe recap patches."
    assert found(paper) == set()


def test_threat_model_counts_even_under_background():
    paper = f"{OPENING}\n# Background\n## Threat model\nWe are white-box.\n## PGD\nWe recap PGD."
    assert found(paper) == {"white-box", "victim-model"}


def test_structured_abstract():
    assert found(f"Background: Networks err.\nMethods: {OPENING}\nResults: The patch works.") == {
        "spatial"
    }


def test_long_body_needs_more_than_a_passing_mention():
    paper = f"{OPENING}\n1 Method\n" + "We take a step. " * 40 + "We plot the Hessian. "
    assert found(paper) == set()
    assert found(paper + "Our update inverts the Hessian.") == {"second-order"}


LINES = ["Abstract", OPENING, "It is a patch.", "1 Related Work", "We recap white-box attacks."]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("paper.txt", "\r\n".join(LINES).encode()),
        ("paper.txt", "\n".join(LINES).encode("utf-16")),
        ("paper.md", "\n".join([*LINES, "Café"]).encode("cp1252")),
        ("paper.pdf", pdf_of(LINES)),
        ("1234.56789", pdf_of(LINES)),
    ],
    ids=["crlf", "utf-16", "cp1252", "pdf", "pdf-without-suffix"],
)
def test_load_paper(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert found(load_paper(tmp_path / name)) == {"spatial"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "No such file"),
        ("a.txt", b"", "empty"),
        ("a.txt", b" \n", "no text"),
        ("a.png", b"\x89PNG\0\0", "not text"),
        ("a.pdf", b"%PDF-1.4 and nothing else", "damaged"),
        ("a.pdf", pdf_of([]), "no text layer"),
        ("a.txt", b"a" * (files.MAX_CHARACTERS + 1), "1,000,000 characters"),
    ],
    ids=["missing", "empty", "blank", "binary", "damaged", "scanned", "long"],
)
def test_unusable_file(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot read .*{name}: .*{message}"):
        load_paper(tmp_path / name)


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_PAGES"])
def test_file_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(files, limit, 0)
    (tmp_path / "a.pdf").write_bytes(pdf_of(LINES))
    with pytest.raises(ValueError, match="limit"):
        load_paper(tmp_path / "a.pdf")


def test_pdf_without_pypdf_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "a.pdf").write_bytes(pdf_of(LINES))
    monkeypatch.setitem(sys.modules, "pypdf", None)
    with pytest.raises(ValueError, match=r"advgen\[pdf\]"):
        load_paper(tmp_path / "a.pdf")


def test_blank_text_is_refused():
    with pytest.raises(ValueError, match="no text"):
        read_text(" \n")


@pytest.mark.parametrize(
    "unit", ["a", " ", "\n", "we do not, ", "we compare only ", "# A\n", "a-\n"]
)
def test_repetitive_text_is_read_quickly(unit):
    start = time.process_time()
    read_text(f"{OPENING}\n1 Method\n" + unit * (50_000 // len(unit)))
    assert time.process_time() - start < 2


def test_reading_imports_nothing_heavy():
    code = (
        "import sys; from advgen.ontology.reading import read_text; "
        f"read_text({OPENING!r}); assert not {{'torch', 'pypdf'}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("words", ["Caf\xe9", "\u201cna\xefve\u201d \u2013 \xb18", "\xd7" * 40])
def test_text_is_decoded_as_it_was_written(tmp_path, encoding, words):
    (tmp_path / "a.txt").write_text(f"{OPENING} {words}", encoding=encoding)
    assert load_paper(tmp_path / "a.txt") == f"{OPENING} {words}"
