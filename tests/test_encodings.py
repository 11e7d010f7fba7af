"""Every verb works where the terminal's encoding is not UTF-8, as in a pipe on Windows."""

import json

import pytest
from knowledge_base import ENTRY, own_catalogue
from typer.testing import CliRunner

import advgen
from advgen.cli import app

NAME = "Nightjar-\u03b5\u591c"
ESCAPED = rb"Nightjar-\u03b5\u591c"
ABSTRACT = f"We propose {NAME}, a universal adversarial attack that fools image classifiers."


def run_in_cp1252(*arguments, stdin=None):
    runner = CliRunner(charset="cp1252")
    return runner.invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)


@pytest.fixture
def catalogue(tmp_path):
    return ["--catalogue", own_catalogue(tmp_path, ENTRY.replace("Nightjar", NAME))]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["classify", ABSTRACT], 0),
        (["check", f"scope: {NAME}"], 1),
        (["generate", f"scope: {NAME}"], 2),
        (["compare", NAME, NAME], 2),
    ],
)
def test_character_that_the_encoding_lacks_is_escaped(arguments, code):
    result = run_in_cp1252(*arguments)
    assert result.exit_code == code
    assert ESCAPED in result.stdout_bytes + result.stderr_bytes


def test_tables_use_characters_that_the_encoding_has():
    assert b"\\u25" not in run_in_cp1252("attacks").stdout_bytes


def test_output_for_programs_loses_nothing(catalogue):
    found = json.loads(run_in_cp1252("classify", "NJ-1", *catalogue, "--json").stdout_bytes)
    assert found["entries"][0]["name"] == NAME
    assert NAME.encode() in run_in_cp1252("query", "--export", "turtle", *catalogue).stdout_bytes
    assert not run_in_cp1252("query", "--bibtex").stdout_bytes.decode().isascii()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_standard_input_is_decoded_like_a_file(encoding):
    result = run_in_cp1252("classify", "-", "--json", stdin=ABSTRACT.encode(encoding))
    assert json.loads(result.stdout_bytes)["evidence"]["scope"] == {"universal": ABSTRACT}


def test_generated_source_is_utf_8():
    source = run_in_cp1252("generate", "sigma-zero").stdout_bytes.decode()
    assert source == advgen.generate("sigma-zero")
    assert not source.isascii()
