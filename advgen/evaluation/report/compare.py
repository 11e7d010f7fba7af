"""Two finished runs side by side."""

import math
import os
from dataclasses import asdict, dataclass
from statistics import fmean, median
from typing import Any

from scipy import stats

from advgen.evaluation.errors import InputError
from advgen.evaluation.report.figures import FIGURES
from advgen.evaluation.runs.folder import open_run
from advgen.evaluation.runs.provenance import MODEL
from advgen.ontology.taxonomy import dimensions

SIGNIFICANT = 0.05
TIE = 1e-3  # the relative difference below which two values count as equal
Run = dict[str, Any]


@dataclass
class Comparison:
    first: dict[str, Any]  # figures, with their intervals
    second: dict[str, Any]
    differences: dict[str, list[Any]]  # what the two runs did not have in common
    obstacle: str | None = None  # why they cannot be ranked
    figure: str = "robust_accuracy"  # the one that the goal is about
    change: float = 0.0  # of that figure, from the first run to the second
    is_paired: bool = False  # whether they saw the same images
    is_about_attacks: bool = False  # whether one model met two attacks
    better: int | None = None  # images on which the second withstood more
    worse: int | None = None
    p_value: float = 1.0
    trend: int = 0  # 1 if the images favour the second, and -1 if the first

    @property
    def verdict(self) -> str:
        """Of the second: `better`, `worse`, `no clear difference`, `withheld` or `incomparable`."""
        if self.obstacle:
            return "incomparable"
        if self.first["withheld"] or self.second["withheld"]:
            return "withheld"
        if self.p_value >= SIGNIFICANT or self.trend * self.change < 0:
            return "no clear difference"
        return "better" if self.trend > 0 else "worse"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict}


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> Comparison:
    """A sign test on the same images (McNemar's, for classifiers), else Mann and Whitney's."""
    runs = [open_run(each).results for each in (first, second)]
    try:
        kept = [*FIGURES, "intervals", "withheld", "images", "attack_passes"]
        figures = [{name: run[name] for name in kept if name in run} for run in runs]
        found = Comparison(figures[0], figures[1], _differences(runs))
        found.obstacle = _obstacle(runs, found.differences)
        if not found.obstacle:
            found.is_about_attacks = _attacks_differ(runs, found.differences)
            _test(found, runs)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the results of a run are incomplete: {error}") from error
    return found


def _differences(runs: list[Run]) -> dict[str, list[Any]]:
    settings = [run["spec"] | {"attacks": run["attacks"]} for run in runs]
    return {
        name: [each.get(name) for each in settings]
        for name in [*dimensions(), "passes", "blocks", "parameters", "attacks"]
        if _meaning(settings[0].get(name)) != _meaning(settings[1].get(name))
    }


def _meaning(setting: Any) -> Any:
    """Without what makes no difference: the order of options, and the names of the classes."""
    if isinstance(setting, str):
        return {setting: {}}
    if isinstance(setting, list) and all(isinstance(each, str) for each in setting):
        return {each: {} for each in setting}
    if not isinstance(setting, dict):
        return setting
    return {
        option: {k: v for k, v in values.items() if k != "class-names"}
        if isinstance(values, dict)
        else values
        for option, values in setting.items()
    }


def _obstacle(runs: list[Run], differences: dict[str, list[Any]]) -> str | None:
    threat = [name for name, each in dimensions().items() if "attack strategy" not in each.group]
    if all(run["spec"]["scope"] == "individual" for run in runs):
        threat.remove("data-knowledge")  # such an attack uses no other image
    if differing := [name for name in threat if name in differences]:
        return f"they differ in their {' and '.join(differing)}"
    models = [run["setup"].get("inputs", {}).get(MODEL) for run in runs]
    if _attacks_differ(runs, differences) and (None in models or models[0] != models[1]):
        return "they used different attacks, and a model looks more robust under a weaker one"
    return None


def _attacks_differ(runs: list[Run], differences: dict[str, list[Any]]) -> bool:
    """The default may take other steps for each model, and is the same adversary all the same."""
    if differences.keys() & {"model-basis", "blocks", "parameters"}:
        return True
    if all(run["setup"].get("is_default") for run in runs):
        return False
    first, second = ({*run["attacks"][: len(run["setup"]["attacks"])]} for run in runs)
    return first != second


def _test(found: Comparison, runs: list[Run]) -> None:
    found.figure = _figure_of(runs)
    (keys, before), (other_keys, after) = (_per_image(run, found.figure) for run in runs)
    found.is_paired = keys == other_keys
    if found.is_paired:
        pairs = [(a, b) for a, b in zip(before, after, strict=True) if None not in (a, b)]
        before, after = [a for a, _ in pairs], [b for _, b in pairs]
    before, after = ([each for each in side if each is not None] for side in (before, after))
    if not before or not after:
        found.obstacle = "a run has no image that the goal is about"
        return
    if all(found.figure in run for run in runs):
        found.change = runs[1][found.figure] - runs[0][found.figure]
    else:
        centre = median if found.figure == "median_distance" else fmean
        found.change = change if math.isfinite(change := centre(after) - centre(before)) else 0.0
    if found.is_paired:
        signs = [b > a for a, b in pairs if not math.isclose(a, b, rel_tol=TIE)]
        found.better, found.worse = sum(signs), len(signs) - sum(signs)
        found.trend = 1 if found.better > found.worse else -1
        found.p_value = float(stats.binomtest(sum(signs), len(signs)).pvalue) if signs else 1.0
    elif len({*before, *after}) > 1:
        test = stats.mannwhitneyu(after, before)
        found.trend = 1 if test.statistic > len(before) * len(after) / 2 else -1
        found.p_value = float(test.pvalue)


def _figure_of(runs: list[Run]) -> str:
    spec = runs[0]["spec"]
    if any(each.get("eps") == "min" for each in _meaning(spec["imperceptibility"]).values()):
        return "median_distance"
    if spec["specificity"] == "untargeted":
        return "robust_accuracy"
    # Format 1 does not always have the first.
    return "withstood" if all("withstood" in run["per_image"] for run in runs) else "unmet"


def _per_image(run: Run, figure: str) -> tuple[list[int], list[Any]]:
    """Each scored image's checksum and value, in the order of the checksums. More is better."""
    images = run["per_image"]
    if figure == "median_distance":
        found = zip(images["distance"], images["success"], strict=True)
        values = [distance if success else math.inf for distance, success in found]
    else:
        values = [1 - each for each in images["met"]] if figure == "unmet" else images[figure]
    rows = zip(images["checksum"], values, images["scored"], images["in_context"], strict=True)
    kept = sorted((row for row in rows if row[2] and row[3]), key=lambda row: row[0])
    return [row[0] for row in kept], [row[1] for row in kept]
