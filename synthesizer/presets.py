"""Named attacks: each is a spec's worth of defaults and some pinned blocks."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

from advgen.ontology.checking import check
from advgen.ontology.findings import SpecError
from advgen.ontology.spec import Spec
from advgen.ontology.spelling import Vocabulary


class Preset(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    title: str
    aliases: list[str] = []
    cites: list[str] = []
    differs: str | None = None  # from the published algorithm; None if it is that exactly
    default: int | None = None  # its place among the attacks tried when a spec names none
    needs: list[str] = []  # capabilities without which it is not the default
    covers: list[str] = []  # presets that are not worth a lane beside this one
    spec: dict[str, Any] = {}  # fills what the user's spec leaves open
    blocks: dict[str, Any] = {}

    def defaults(self) -> Spec:
        verdict = check(self.spec)
        if not verdict.valid:
            raise SpecError(verdict.errors)
        return verdict.spec


@cache
def presets() -> dict[str, Preset]:
    files = sorted((Path(__file__).parent / "presets").glob("*.yaml"))
    return {
        name: Preset(name=name, **entry)
        for file in files
        for name, entry in yaml.load(file.read_bytes(), yaml.CSafeLoader).items()
    }


def preset_names() -> Vocabulary:
    return Vocabulary("attack", {name: preset.aliases for name, preset in presets().items()})
