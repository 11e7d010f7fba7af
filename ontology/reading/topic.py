"""Decide whether a text presents an evasion attack on images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from advgen.ontology.reading.cues import any_of, load_cues
from advgen.ontology.reading.statements import Statement

# The first sentences about the authors' work name the contribution; later ones list side results.
_LEADING_WEIGHTS = (2.0, 1.5)
# What the authors say they perturb counts for several words that merely occur.
_PERTURBED_INPUT_WEIGHT = 4
# A paper that is partly defence and partly analysis is still no attack.
_OTHER_RIVALS_SHARE = 0.3


@dataclass(frozen=True)
class Verdict:
    is_attack: bool
    reason: str


def judge_topic(words: str, statements: list[Statement]) -> Verdict:
    """`words` is the whole normalised abstract: its background also tells the field."""
    cues = load_cues("topics")
    if not any_of(cues["field"]).search(words):
        return Verdict(False, "It does not mention adversarial examples or fooling a model.")

    other_inputs = any_of(cues["other-inputs"]).findall(words)
    lead = len(other_inputs) - max(1, len(any_of(cues["images"]).findall(words)))
    others, images = (_support(cues[f"perturbed-{k}"], statements)[0] for k in ("others", "images"))
    if other_inputs and lead > _PERTURBED_INPUT_WEIGHT * (images - others):
        commonest = max(other_inputs, key=other_inputs.count)
        return Verdict(False, f'It is about inputs other than images ("{commonest}").')

    opposed = any_of(cues["opposed"])
    offensive = [replace(s, affirmed=opposed.sub(";", s.affirmed)) for s in statements]
    attack_score, attack_sentence = _support(cues["attack"], offensive)
    attack_score += _support(cues["claim"], offensive)[0]
    *lesser, (rival_score, reason) = sorted(_rival(r, words, statements) for r in cues["rivals"])
    if rival_score + _OTHER_RIVALS_SHARE * sum(score for score, _ in lesser) > attack_score:
        return Verdict(False, reason)
    mentions = [s.sentence for s in offensive if any_of(cues["mention"]).search(s.affirmed)]
    if not attack_sentence and mentions and 4 * len(mentions) >= len(offensive):
        attack_sentence = mentions[0]
    if not attack_sentence:
        return Verdict(False, "No sentence about its own work presents an attack.")
    return Verdict(True, f'It presents an evasion attack: "{attack_sentence}"')


def _rival(rival: Mapping[str, Any], words: str, statements: list[Statement]) -> tuple[float, str]:
    score, quoted = _support(rival["says"], statements)
    if rival.get("background") and len(found := any_of(rival["says"]).findall(words)) > 1:
        score, quoted = score + 1, quoted or found[0]
    return score * rival["weight"], f'{rival["reason"]}: "{quoted}"'


def _support(phrases: list[str], statements: list[Statement]) -> tuple[float, str]:
    """The weighted number of statements that hold one of the phrases, and the first of them."""
    pattern = any_of(phrases)
    hits = [i for i, statement in enumerate(statements) if pattern.search(statement.affirmed)]
    score = sum(_LEADING_WEIGHTS[i] if i < len(_LEADING_WEIGHTS) else 1.0 for i in hits)
    return score, statements[hits[0]].sentence if hits else ""
