"""The examples of README.md and docs/ work, and their links lead somewhere.

Each page is run from top to bottom, in a scratch folder that holds a copy of examples/.

- A block that follows the words "Save ... as `FILE`" is written to that file.
- `python` blocks are run in one namespace, which starts with `doc_stand_ins.python_names`.
  `pycon` blocks are run in it too, and their output must match.
- In `sh` and `console` blocks, commands that start with `advgen`, `python FILE.py` (except the
  benchmarks) and `FILE_COMMANDS` are run. They must exit with 0, unless a comment on the line
  says "exits with N". The output that a `console` block shows must match.
- In output, `...` stands for any text, and the amount of white space does not matter.
- A `yaml` block that has any of a spec's keys must pass `advgen check`.
- Specs, models, weights, images and runs that a command names are made up if they do not exist,
  and `--size` is replaced by a small one.
- An example that matches `NEEDS_MORE` is not run. Its flags or its syntax are still checked.
- Blocks in other languages, such as `text`, are left alone.
"""

import doctest
import itertools
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from string import Template
from urllib.parse import unquote, urlsplit

import pytest
import typer
import yaml
from doc_pages import PAGES, ROOT, anchors, blocks, commands, links
from doc_stand_ins import at_small_size, make_inputs, python_names
from typer.testing import CliRunner

import advgen
from advgen.cli import app

NEEDS_MORE = re.compile(
    r"""
    \b(timm|torchvision|hf):\S | https?:// | pretrained=True | load_dataset\(  # a download
    | \b(cuda|mps)\b                                                           # a GPU
    | \.(onnx|pt2)\b                                                           # an exported model
    | \s\.\.\.(\s+-|\s*$)                                                      # a gap to fill in
    """,
    re.VERBOSE,
)
FILE_COMMANDS = {"cat", "cp", "echo", "ls", "mkdir", "mv", "printf"}
LOOSE = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    def refuse(_, address):
        pytest.fail(f"An example tried to connect to {address}.")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    yield tmp_path
    # Two pages may each save a module under the same name.
    for name in {file.stem for file in tmp_path.glob("*.py")} & sys.modules.keys():
        del sys.modules[name]


@every_page
def test_examples_work(page, scratch):
    run_page(page)


@every_page
def test_links_resolve(page):
    assert broken_links(page) == []


def broken_links(page):
    broken = []
    for link in links(page):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        has_anchor = parts.fragment and target.suffix == ".md"
        if parts.scheme:
            continue
        if not target.exists() or (has_anchor and unquote(parts.fragment) not in anchors(target)):
            broken.append(link)
    return broken


def run_page(page):
    names, variables = python_names(), {}
    for block in blocks(page):
        try:
            run_block(block, names, variables)
        except Exception as error:
            error.add_note(f"In the example at {page.name}:{block.line}")
            raise


def run_block(block, names, variables):
    if block.saved_as:
        Path(block.saved_as).parent.mkdir(parents=True, exist_ok=True)
        Path(block.saved_as).write_text(block.text, encoding="utf-8")
    if block.language == "yaml":
        check_spec(block.text)
    elif block.language == "python":
        code = compile(block.text, "example", "exec")
        if not block.saved_as and not NEEDS_MORE.search(block.text):
            exec(code, names)
    elif block.language == "pycon" and not NEEDS_MORE.search(block.text):
        run_session(block.text, names)
    elif block.language in ("sh", "bash", "console") and not block.saved_as:
        for line, shown in commands(block):
            run_line(line, shown, variables)


def check_spec(text):
    content = yaml.safe_load(text)
    if isinstance(content, dict) and content.keys() & advgen.spec_schema()["properties"].keys():
        verdict = advgen.check(text)
        with_extensions = (advgen.check(text, [file]) for file in Path().rglob("*.ttl"))
        assert verdict.valid or any(each.valid for each in with_extensions), verdict.errors


def run_session(text, names):
    session = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    report = StringIO()
    outcome = doctest.DocTestRunner(verbose=False, optionflags=LOOSE).run(
        session, out=report.write, clear_globs=False
    )
    assert not outcome.failed, report.getvalue()
    names.update(session.globs)


def run_line(line, shown, variables):
    words = shlex.split(Template(line).safe_substitute(variables), comments=True)
    if len(words) == 1 and re.match(r"\w+=", words[0]):
        variables.update([words[0].split("=", 1)])
        return
    expected = re.search(r"#.*[Ee]xits with (\d)", line)
    for is_joint, command in itertools.groupby(words, lambda word: word == "&&"):
        if not is_joint and (outcome := run_command(list(command))):
            code, output = outcome
            assert code == (int(expected[1]) if expected else 0), f"{line}\n{output}"
            matches = doctest.OutputChecker().check_output(shown, output, LOOSE)
            assert matches or not shown.strip(), f"{line}\nprints:\n{output}"


def run_command(words):
    """The exit code and the output, or None for a command that is not run."""
    if words[-2:-1] == [">"]:
        if outcome := run_command(words[:-2]):
            Path(words[-1]).write_text(outcome[1], encoding="utf-8")
        return outcome
    program, *arguments = words
    if program == "advgen":
        return run_advgen(arguments)
    if program == "python" and re.fullmatch(r"(?!benchmarks/).*\.py", "".join(arguments[:1])):
        return run_script(arguments)
    if program in FILE_COMMANDS:
        done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        return done.returncode, done.stdout + done.stderr
    return None


def run_advgen(arguments):
    if NEEDS_MORE.search(" ".join(arguments)):
        verb = typer.main.get_command(app).commands[arguments[0]]
        known = {flag for each in verb.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in arguments if re.fullmatch(r"--?[a-z-]+", word)} <= known
        return None
    make_inputs(arguments)
    result = CliRunner().invoke(app, at_small_size(arguments), catch_exceptions=False)
    return result.exit_code, result.output


def run_script(arguments):
    if NEEDS_MORE.search(Path(arguments[0]).read_text(encoding="utf-8")):
        return None
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(StringIO()) as output:
        patch.setattr(sys, "argv", arguments)
        runpy.run_path(arguments[0], run_name="__main__")
    return 0, output.getvalue()


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("python", "advgen.no_such_name"),
        ("pycon", ">>> 1 + 1\n3"),
        ("yaml", "scope: global"),
        ("sh", "advgen attacks && advgen check 'scope: global'"),
        ("sh", "advgen check pgd  # exits with 1"),
        ("sh", "advgen evaluate pgd --model timm:resnet18 --no-such-flag"),
        ("console", "$ advgen check pgd\nThe spec is not valid."),
    ],
)
def test_a_wrong_example_is_caught(scratch, language, text):
    (scratch / "page.md").write_text(f"```{language}\n{text}\n```\n")
    with pytest.raises((AssertionError, AttributeError)):
        run_page(scratch / "page.md")


def test_a_wrong_link_is_caught(tmp_path):
    (tmp_path / "a.md").write_text("# The `eps` bound\n[a](#the-eps-bound) [b](#eps) [c](b.md)")
    assert broken_links(tmp_path / "a.md") == ["#eps", "b.md"]
