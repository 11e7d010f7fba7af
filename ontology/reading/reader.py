"""From text to a reading: sections, then statements, then the topic and the options."""

from dataclasses import dataclass, field

from advgen.ontology.reading.files import check_size
from advgen.ontology.reading.options import Claims, find_details, find_options
from advgen.ontology.reading.sections import split_paper
from advgen.ontology.reading.sentences import normalise, split_sentences
from advgen.ontology.reading.statements import abstract_statements, body_statements
from advgen.ontology.reading.topic import judge_topic


@dataclass(frozen=True)
class Reading:
    """What a text says about its own attack. Whatever it is silent on is left out."""

    is_attack: bool
    """Whether it presents an evasion attack on images. If not, only `reason` is filled."""
    reason: str
    evidence: dict[str, dict[str, str]] = field(default_factory=dict)
    """dimension -> option -> the sentence that supports it."""
    task: str | None = None
    """classification, segmentation, detection, tracking, depth, optical-flow or face-recognition"""
    norms: list[str] = field(default_factory=list)
    """Of l0, l1, l2 and linf."""

    @property
    def options(self) -> dict[str, list[str]]:
        """dimension -> options; the union over the settings that the text describes."""
        return {dimension: list(options) for dimension, options in self.evidence.items()}


def read_text(text: str) -> Reading:
    """Read an abstract or a whole paper, in English.

    Raises ValueError if the text is blank or longer than 1,000,000 characters.
    """
    check_size(text)
    paper = split_paper(text)
    abstract = abstract_statements(paper.abstract)
    verdict = judge_topic(" ".join(map(normalise, split_sentences(paper.abstract))), abstract)
    if not verdict.is_attack:
        return Reading(False, verdict.reason)

    claims = Claims(abstract, [s for section in paper.sections for s in body_statements(section)])
    evidence = find_options(claims)
    # The abstract names the main task; the body may add side experiments on others.
    tasks = find_details("task", Claims(abstract)) or find_details("task", claims)
    is_norm_bounded = "lp" in evidence.get("imperceptibility", {})
    norms = find_details("norms", claims) if is_norm_bounded else []
    return Reading(True, verdict.reason, evidence, tasks[0] if tasks else None, norms)
