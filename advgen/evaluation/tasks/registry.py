"""The tasks by name. The taxonomy lists them, and each has a module of its name with a `TASK`."""

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.tasks.base import Task
from advgen.ontology.taxonomy import dimensions


@cache
def tasks() -> dict[str, type[Task]]:
    return {
        name: import_module(f"advgen.evaluation.tasks.{name.replace('-', '_')}").TASK
        for name in dimensions()["task"].options
    }


def task_of(output: Any, images: Tensor) -> str:
    """The task of a model that returns this output for these images."""
    found = [name for name, task in tasks().items() if task.recognises(output, images)]
    if len(found) != 1:
        raise InputError(
            f"the model's output does not tell which task it does: {' or '.join(found or tasks())}"
        )
    return found[0]
