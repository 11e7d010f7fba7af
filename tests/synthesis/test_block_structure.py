"""The structure that blocks rely on, and the shape of a generated module."""

import ast
import importlib.util
import re
import subprocess
import sys

import pytest
import torch
from oracles import linear
from typer.testing import CliRunner

import advgen
from advgen.cli import app
from advgen.ontology import turtle
from advgen.synthesizer.definitions import BLOCKS_FOLDER
from advgen.synthesizer.library import load_library
from advgen.synthesizer.resolving.resolver import Resolver
from advgen.synthesizer.resolving.situation import Situation
from advgen.templates.blocks.optimizers.combinators import run_afresh
from advgen.templates.blocks.rows import Ball, Column, Rows


@pytest.fixture
def rows():
    numbers = torch.arange(4.0)
    return Rows(index=numbers, ball=Ball(radius=numbers, low=-numbers, high=numbers))


def test_every_state_and_ball_loses_the_finished_rows(rows):
    own = rows.track(Column(values=10 * rows.index))
    remembered = rows.state_of("block", lambda: Column(values=100 * rows.index))
    with rows.within(2 * rows.radius) as ball:
        rows.keep_only(torch.tensor([1, 3]))
        assert rows.radius.tolist() == ball.radius.tolist() == [2, 6]
    assert rows.radius.tolist() == rows.high.tolist() == [1, 3]
    assert (own.values.tolist(), remembered.values.tolist()) == ([10, 30], [100, 300])


def test_a_new_run_and_a_subset_of_rows_start_without_state(rows):
    rows.state_of("block", lambda: Column(values=rows.index))
    repeated = rows[torch.tensor([2, 2])]
    assert not repeated.states
    assert repeated.radius.tolist() == [2, 2]
    list(run_afresh(None, rows, lambda problem, rows: iter(())))
    assert not rows.states
    assert not rows.tracked


def test_mypy_refuses_a_misspelt_column_and_a_write_to_the_radius(tmp_path):
    (tmp_path / "edited.py").write_text(
        advgen.generate("pgd")
        + "def wrong(rows: Rows) -> None:\n"
        + "    rows.detla = rows.best\n"
        + "    rows.radius = rows.best\n"
        + "    replace(rows, lables=rows.best)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=skip", "edited.py"]
    found = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stdout
    assert re.search(r'"detla"(.|\n)*"radius".*read-only(.|\n)*"lables"', found), found


def test_all_of_pgd_stands_in_its_first_120_lines():
    source = advgen.generate("pgd")
    nodes = [node for node in ast.parse(source).body if hasattr(node, "name")]
    first = [node.name for node in nodes if node.end_lineno <= 120]
    assert first[:2] == ["attack", "descend"]
    assert {"random_start", "differentiate", "log_odds", "Linf", "Additive"} <= {*first}
    assert (
        source.index("class Additive") < source.index("# The harness") < source.index("class Rows")
    )
    assert "__main__" not in source


@pytest.mark.parametrize("name", ["pgd", "race", "universal"])
def test_a_module_runs_without_an_entry_in_sys_modules(name, tmp_path):
    (tmp_path / "loose.py").write_text(advgen.generate({"attack": name, "passes": 10}))
    found = importlib.util.spec_from_file_location("loose", tmp_path / "loose.py")
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    assert module.attack(*linear(count=4), eps=0.3).success.any()


def generate(path, *more):
    return CliRunner().invoke(app, ["generate", *more, "-o", str(path)])


def test_an_edited_module_is_only_overwritten_by_force(tmp_path):
    path = tmp_path / "attack.py"
    path.write_text(advgen.generate("pgd"), newline="\r\n")
    assert generate(path, "fgsm", "--script").exit_code == 0
    assert path.read_text() == advgen.generate("fgsm", script=True)
    for edited in path.read_text().replace("8 / 255", "4 / 255"), path.read_text() + "mine = 1\n":
        path.write_text(edited)
        refusal = generate(path, "pgd")
        assert (refusal.exit_code, path.read_text()) == (2, edited)
        assert "--force" in refusal.output
    assert generate(path, "pgd", "--force").exit_code == 0
    assert path.read_text() == advgen.generate("pgd")


def test_a_module_without_a_checksum_is_regenerated_and_kept(tmp_path):
    old = '"""Generated; do not edit. To regenerate: advgen generate pgd"""\n'
    (tmp_path / "attack.py").write_text(old)
    assert generate(tmp_path / "attack.py", "pgd").exit_code == 0
    assert (tmp_path / "attack.py").read_text() == advgen.generate("pgd")
    assert (tmp_path / "attack.py.bak").read_text() == old


def test_a_task_without_class_scores_is_offered_no_class_loss():
    given = frozenset({"gradients", "scores", "individual", "untargeted", "lp", "linf", "bounded"})
    library = load_library()
    resolver = Resolver(library, Situation(given, frozenset(), frozenset(), {}, {}), {})
    for role in "loss", "criterion", "target":
        assert {block.name for block in library.of_role(role)} <= resolver.pruned.keys()
    assert "descend" not in resolver.pruned


@pytest.mark.parametrize("task", turtle.tasks())
def test_a_task_is_one_file_of_blocks_that_nothing_else_imports(task):
    own = BLOCKS_FOLDER / "tasks" / f"{task}.py"
    described = turtle.describe(turtle.load([turtle.FOLDER / "tasks" / f"{task}.ttl"]))
    listed = {turtle.local_name(iri) for iri, about in described.items() if about["role"]}
    blocks = load_library().blocks.values()
    assert listed == {block.name for block in blocks if block.definition.file.path == own}
    for path in BLOCKS_FOLDER.rglob("*.py"):
        assert f"tasks.{task}" not in path.read_text("utf-8")
