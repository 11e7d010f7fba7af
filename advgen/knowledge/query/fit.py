"""Whether a published setting fits a threat model, one dimension at a time.

Both sides are sets of facts: option ids, and `norm.l2` or `measure.flow`. A dimension's judgement
depends on nothing but its own facts, so the explorer can carry all of them as a table.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from advgen.knowledge.catalogue.entries import Setting
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import dimensions, options

Facts = frozenset[str]
Profile = dict[str, Facts]  # by dimension


class Judgement(NamedTuple):
    distance: int = 0  # from the threat model; attacks are ranked by the sum
    need: str | None = None  # completes "it needs ..."; None if it fits
    is_stated: bool = True


_EXACT, _NEAR, _NOT_STATED = Judgement(), Judgement(1), Judgement(2, is_stated=False)
_LIMITED = "model-knowledge.query-limited"
_NO_DATA = "data-basis.no-data"
_SIZES = frozenset({"imperceptibility.lp", "imperceptibility.attention"})
DETAILS = {"norm": "imperceptibility.lp", "measure": "imperceptibility.attention"}


def _needs(need: str) -> Judgement:
    return Judgement(1, need)


def _names(facts: Iterable[str], word: str = "or") -> str:
    return f" {word} ".join(sorted(fact.partition(".")[2] for fact in facts))


def _under(prefix: str, facts: Iterable[str]) -> Facts:
    return frozenset(fact for fact in facts if fact.startswith(f"{prefix}."))


def _profile(facts: list[str]) -> Profile:
    profile = {dimension: _under(dimension, facts) for dimension in dimensions()}
    profile["imperceptibility"] |= _under("norm", facts) | _under("measure", facts)
    return profile


def wanted_by(spec: Spec) -> Profile:
    stated = {key: spec.values(owner).get(key) for key, owner in DETAILS.items()}
    return _profile([*spec.options, *(f"{key}.{value}" for key, value in stated.items() if value)])


@cache
def offered_by(setting: Setting) -> Profile:
    details = [f"norm.{n}" for n in setting.norms] + [f"measure.{m}" for m in setting.measures]
    profile = _profile([f"task.{setting.task}", *setting.options, *details])
    # Using data takes knowing it, and an individual attack needs none but its own image.
    used = {fact.replace("data-basis", "data-knowledge") for fact in profile["data-basis"]}
    profile["data-knowledge"] |= used & options().keys()
    if not profile["data-basis"] and "scope.individual" in setting.options:
        profile["data-basis"] = frozenset({"scope.individual"})
    return profile


def _any_shared(phrase: str) -> Callable[[Facts, Facts], Judgement]:
    def judge(wanted: Facts, offered: Facts) -> Judgement:
        if not offered:
            return _NOT_STATED
        return _EXACT if wanted & offered else _needs(phrase.format(_names(offered)))

    return judge


@cache
def _level(option_id: str) -> int:
    """A place in the order of knowledge. Limited queries, if nothing else is said, give scores."""
    if option_id == _LIMITED:
        return _level("model-knowledge.output-transparent")
    return max((1 + _level(below) for below in options()[option_id].exceeds), default=0)


def _model_knowledge(wanted: Facts, offered: Facts) -> Judgement:
    """A paper that does not say what it needs is sure to fit only those who know everything."""
    if offered:
        return _knowledge(wanted, offered)
    if "model-knowledge.white-box" in wanted:
        return Judgement(1 + _level("model-knowledge.white-box"), is_stated=False)
    return _needs("knowledge that its paper does not state")


def _knowledge(wanted: Facts, offered: Facts) -> Judgement:
    if not offered:
        return _NOT_STATED
    has, takes = (max(facts - {_LIMITED} or facts, key=_level) for facts in (wanted, offered))
    if _level(takes) > _level(has):
        name = "output-transparent" if takes == _LIMITED else _names([takes])
        return Judgement(_level(takes) - _level(has), f"{name} knowledge")
    if _LIMITED in wanted and _LIMITED not in offered and _level(takes):
        return _needs("no limit on queries")
    return Judgement(_level(has) - _level(takes))


def _imperceptibility(wanted: Facts, offered: Facts) -> Judgement:
    """An attack that claims no bound meets none, so here silence does not fit."""
    if unmet := _under("imperceptibility", wanted) - _SIZES - offered:
        return _needs(f"no demand for {_names(unmet, 'and')} imperceptibility")
    if not wanted & _SIZES:
        return _EXACT
    verdicts = [
        _any_shared(f"the {{}} {key}")(_under(key, wanted), _under(key, offered))
        if _under(key, wanted)
        else _EXACT
        for key, owner in DETAILS.items()
        if owner in wanted & offered
    ]
    if verdicts:
        return min(verdicts, key=lambda verdict: (verdict.need is not None, verdict.distance))
    if other := offered & _SIZES:
        return _needs(f"{_names(other)} imperceptibility")
    return _needs("no bound on the size of the change")


def _input_constraint(wanted: Facts, offered: Facts) -> Judgement:
    spatial = frozenset({"input-constraint.spatial"})
    if spatial <= wanted - offered:
        return _needs("the whole image")
    if "input-constraint.physical" in wanted - offered:
        return _needs("a digital feed")
    if "input-constraint.digital" in wanted and "input-constraint.physical" in offered:
        return _needs("a physical feed")
    return _NEAR if spatial <= offered - wanted else _EXACT if offered else _NOT_STATED


def _model_basis(wanted: Facts, offered: Facts) -> Judgement:
    if lacking := offered - wanted:
        return _needs(f"a {_names(lacking, 'and a')} to compute with")
    return _EXACT if offered == wanted else _NEAR if offered else _NOT_STATED


def _data_basis(wanted: Facts, offered: Facts) -> Judgement:
    if wanted & offered:
        return _EXACT
    if offered & {_NO_DATA, "scope.individual"}:
        return _NEAR
    if offered or _NO_DATA in wanted:
        return _needs(f"{_names(offered) or 'images'} to fit on")
    return _NOT_STATED


_JUDGES: dict[str, Callable[[Facts, Facts], Judgement]] = {
    "task": _any_shared("the {} task"),
    "specificity": _any_shared("the {} goal"),
    "scope": _any_shared("{} scope"),
    "imperceptibility": _imperceptibility,
    "model-knowledge": _model_knowledge,
    "data-knowledge": _knowledge,
    "input-constraint": _input_constraint,
    "model-basis": _model_basis,
    "data-basis": _data_basis,
    "optimization": _any_shared("{} optimization"),
}


@cache
def judge(dimension: str, wanted: Facts, offered: Facts) -> Judgement:
    return _JUDGES[dimension](wanted, offered) if wanted else _EXACT


class Fit(NamedTuple):
    needs: dict[str, str]  # by dimension
    not_stated: list[str]  # dimensions that the threat model fixes, and the paper leaves open
    distance: int
    setting: Setting


def closest(wanted: Profile, settings: Iterable[Setting]) -> Fit:
    """The setting that needs the fewest things, and of those the nearest."""
    return min((_fit(wanted, each) for each in settings), key=lambda f: (len(f.needs), f.distance))


def _fit(wanted: Profile, setting: Setting) -> Fit:
    offered = offered_by(setting)
    verdicts = {name: judge(name, facts, offered[name]) for name, facts in wanted.items() if facts}
    return Fit(
        {name: verdict.need for name, verdict in verdicts.items() if verdict.need},
        [name for name, verdict in verdicts.items() if not verdict.is_stated],
        sum(verdict.distance for verdict in verdicts.values()),
        setting,
    )
