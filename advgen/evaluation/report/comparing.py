"""Two finished runs side by side."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from scipy import stats

from advgen.evaluation.errors import InputError
from advgen.evaluation.report.figures import FIGURES
from advgen.evaluation.run_folder import open_run
from advgen.ontology.taxonomy import dimensions

SIGNIFICANT = 0.05


@dataclass
class Comparison:
    first: dict[str, Any]  # figures, with their intervals
    second: dict[str, Any]
    differences: dict[str, list[Any]]  # what the two runs did not have in common
    is_paired: bool  # whether they saw the same images
    better: int | None  # images that the second gets more right under attack
    worse: int | None
    p_value: float

    @property
    def change(self) -> float:
        return self.second["robust_accuracy"] - self.first["robust_accuracy"]

    @property
    def verdict(self) -> str:
        """`better`, `worse` or `no clear difference`, of the second; or `withheld`."""
        if self.first["withheld"] or self.second["withheld"]:
            return "withheld"
        if self.p_value >= SIGNIFICANT or not self.change:
            return "no clear difference"
        return "better" if self.change > 0 else "worse"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"change": self.change, "verdict": self.verdict}


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> Comparison:
    """A sign test on the same images (McNemar's, for classifiers), else Mann and Whitney's."""
    runs = [open_run(each).results for each in (first, second)]
    try:
        (keys, before), (other_keys, after) = map(_accuracies, runs)
        kept = [*FIGURES, "intervals", "withheld", "images", "attack_passes"]
        figures = [{name: run[name] for name in kept if name in run} for run in runs]
        settings = [run["spec"] | {"attacks": run["attacks"]} for run in runs]
    except (KeyError, TypeError) as error:
        raise InputError(f"the results of a run are incomplete: {error}") from error
    differences = {
        name: [each.get(name) for each in settings]
        for name in [*dimensions(), "passes", "attacks"]
        if settings[0].get(name) != settings[1].get(name)
    }
    if keys != other_keys:
        p_value = float(stats.mannwhitneyu(before, after).pvalue) if before and after else 1.0
        return Comparison(figures[0], figures[1], differences, False, None, None, p_value)
    changes = [b - a for a, b in zip(before, after, strict=True)]
    better, worse = sum(each > 0 for each in changes), sum(each < 0 for each in changes)
    p_value = float(stats.binomtest(better, better + worse).pvalue) if better + worse else 1.0
    return Comparison(figures[0], figures[1], differences, True, better, worse, p_value)


def _accuracies(run: dict[str, Any]) -> tuple[list[int], list[float]]:
    """Each scored image's checksum and accuracy under attack, in the order of the checksums."""
    names = "checksum", "robust_accuracy", "scored", "in_context"
    rows = zip(*(run["per_image"][name] for name in names), strict=True)
    kept = [row for row in rows if row[1] is not None and row[2] and row[3]]
    kept.sort(key=lambda row: row[0])
    return [row[0] for row in kept], [row[1] for row in kept]
