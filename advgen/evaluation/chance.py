"""Whether the model gets clean images right often enough for its labels to be believed."""

from advgen.evaluation.checks import Check
from advgen.evaluation.goals import labelled
from advgen.evaluation.intervals import wilson
from advgen.evaluation.scoring import Shard
from advgen.ontology.spec import Spec

NAME = "clean accuracy"


def above_chance(spec: Spec, shard: Shard, classes: int | None) -> Check:
    counts = labelled(spec, shard.y)
    y, clean = shard.y[counts], shard.clean[counts]
    right, classes = int((y == clean).sum()), classes or max(2, len(y.unique()))
    accuracy, chance = right / max(1, len(y)), 1 / classes
    if "task.segmentation" in spec:  # pixels are too alike to count as trials
        is_chance = len(y) > 0 and accuracy < min(0.35, 1.5 * chance)
    else:
        low, high = wilson(right, len(y), 0.99)
        is_chance = low <= chance + 0.01 and high < chance + 0.45 * (1 - chance)
    if not is_chance:
        return Check(NAME, "passed", "Nothing suggests that the labels mismatch the outputs.")
    predictions = (clean[y == label] for label in y.unique())
    regular = sum(int((each == each.mode().values).sum()) for each in predictions)
    if len(clean.unique()) == 1:
        cause = "It gives one class for everything: check its weights, and --mean and --std."
    elif regular > 0.6 * len(y):
        cause = (
            "The labels probably are in another order than the model's outputs: give the model's"
            " classes in order with --class-names."
        )
    else:
        cause = "Check its weights, --mean and --std, --size and --class-names."
    detail = f"The model gets {accuracy:.1%} of the clean labels right, which is about chance."
    return Check(NAME, "failed", f"{detail} {cause}")
