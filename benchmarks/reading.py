"""Score the paper reader on labelled abstracts.

    python benchmarks/reading.py abstracts.jsonl [--split test] [--errors]

Each line of the file has `id`, `abstract`, `is_attack` and `labels` (dimension -> options).
Titles are never read. With `--split`, the labels come from reading_labels.jsonl instead, which
holds model-labelled papers without their text, so the file only needs `id` and `abstract`. An id
is an arXiv id, or a conference with the title. The cues were written on the development split;
once you have looked at the errors on the test split, it is development data too.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from advgen.ontology.reading import read_text

LABELS = Path(__file__).with_name("reading_labels.jsonl")

Row = dict[str, Any]
Pair = tuple[str, str]


@dataclass
class Tally:
    """Counts of (dimension, option) pairs, by dimension."""

    right: Counter[str] = field(default_factory=Counter)
    predicted: Counter[str] = field(default_factory=Counter)
    labelled: Counter[str] = field(default_factory=Counter)
    predicted_where_labelled: int = 0

    def add(self, predicted: set[Pair], labelled: set[Pair]) -> None:
        self.right.update(dimension for dimension, _ in predicted & labelled)
        self.predicted.update(dimension for dimension, _ in predicted)
        self.labelled.update(dimension for dimension, _ in labelled)
        stated = {dimension for dimension, _ in labelled}
        self.predicted_where_labelled += sum(dimension in stated for dimension, _ in predicted)


def read_rows(path: Path) -> list[Row]:
    lines = path.read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines if line.strip()]


def with_split_labels(rows: list[Row], split: str) -> list[Row]:
    abstracts = {row["id"]: row["abstract"] for row in rows}
    wanted = [row for row in read_rows(LABELS) if row["split"] == split]
    if missing := [row["id"] for row in wanted if row["id"] not in abstracts]:
        raise SystemExit(f"{len(missing)} abstracts of the split are missing, such as {missing[0]}")
    return [{**row, "abstract": abstracts[row["id"]]} for row in wanted]


def pairs(options: Mapping[str, list[str]]) -> set[Pair]:
    return {(dimension, option) for dimension, names in options.items() for option in names}


def share(part: int, whole: int) -> str:
    return f"{part / whole:.3f} ({part}/{whole})" if whole else "none"


def report(rows: list[Row], show_errors: bool) -> None:
    tally = Tally()
    verdicts: Counter[tuple[bool, bool]] = Counter()
    for row in rows:
        reading = read_text(row["abstract"])
        predicted, labelled = pairs(reading.options), pairs(row["labels"])
        tally.add(predicted, labelled)
        verdicts[row["is_attack"], reading.is_attack] += 1
        if show_errors and reading.is_attack != row["is_attack"]:
            print(f"{row['id']} wrong verdict: {reading.reason}")
        elif show_errors:
            for dimension, option in sorted(predicted - labelled):
                print(f"{row['id']} extra {option}: {reading.evidence[dimension][option]}")
            for dimension, option in sorted(labelled - predicted):
                print(f"{row['id']} missed {dimension}/{option}")

    right, attacks = tally.right.total(), sum(row["is_attack"] for row in rows)
    print(f"{len(rows)} abstracts")
    print("attack or not      ", share(verdicts[True, True] + verdicts[False, False], len(rows)))
    print("  on attacks       ", share(verdicts[True, True], attacks))
    print("  on other papers  ", share(verdicts[False, False], len(rows) - attacks))
    print("precision, labelled dimensions only", share(right, tally.predicted_where_labelled))
    print("precision, all dimensions          ", share(right, tally.predicted.total()))
    print("recall                             ", share(right, tally.labelled.total()))
    for dimension in sorted(tally.labelled | tally.predicted):
        precision = share(tally.right[dimension], tally.predicted[dimension])
        recall = share(tally.right[dimension], tally.labelled[dimension])
        print(f"  {dimension:17} precision {precision:18} recall {recall}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the paper reader on labelled abstracts.")
    parser.add_argument("abstracts", type=Path, help="a JSONL file")
    parser.add_argument("--split", choices=["development", "test"], help=f"use {LABELS.name}")
    parser.add_argument("--errors", action="store_true", help="list every disagreement")
    arguments = parser.parse_args()
    rows = read_rows(arguments.abstracts)
    report(with_split_labels(rows, arguments.split) if arguments.split else rows, arguments.errors)


if __name__ == "__main__":
    main()
