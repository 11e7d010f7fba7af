"""The explorer in a real browser, against Python's verdicts."""

import html
import json
import os
import random
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from knowledge_base import ENTRY, own_catalogue, run, run_json

import advgen
from advgen.ontology.parameters import MEASURES, NORMS
from advgen.ontology.taxonomy import dimensions

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
MARKUP = "</script><img src=x><b>Owl</b>"

# Clicks as a user does, and notes only what the page then shows.
DRIVER = """<script>
const texts = (selector) => [...document.querySelectorAll(selector)].map((e) => e.textContent);
const seen = CASES.map((facts) => {
  document.querySelector("[type=reset]").click();
  for (const fact of facts) {
    const control = document.querySelector(`[value="${fact}"]`);
    if (control.tagName === "INPUT") control.click();
    else {
      control.selected = true;
      control.parentElement.dispatchEvent(new Event("change", { bubbles: true }));
    }
  }
  return {
    valid: !document.getElementById("attacks").hidden,
    errors: texts("#findings .error"),
    warnings: texts("#findings .warning"),
    fitting: texts("#fitting .name"),
    near: texts("#near .name"),
    needs: texts("#near .needs"),
    download: document.getElementById("download").href,
    markup: document.querySelectorAll("img, ol b").length,
  };
});
document.body.replaceChildren(Object.assign(document.createElement("output"), {
  textContent: JSON.stringify(seen) }));
</script>"""


def random_picks(generator):
    facts = []
    for dimension in dimensions().values():
        count = generator.choice([0, 0, 0, 1, 1, 1 if dimension.name == "task" else 2])
        facts += generator.sample([each.id for each in dimension.options.values()], count)
    for owner, key, values in ("lp", "norm", NORMS), ("attention", "measure", MEASURES):
        if f"imperceptibility.{owner}" in facts and generator.random() < 0.7:
            facts.append(f"{key}.{generator.choice(values.names)}")
    return facts


def shown_in_browser(page, cases, folder):
    driven = folder / "driven.html"
    driven.write_text(page + DRIVER.replace("CASES", json.dumps(cases)), encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder}/user"]
    dump = subprocess.run([*command, driven.as_uri()], capture_output=True, check=True, timeout=240)
    return json.loads(html.unescape(re.search("<output>(.*)</output>", dump.stdout.decode())[1]))


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_page_and_python_agree(tmp_path):
    catalogue = own_catalogue(tmp_path, ENTRY.replace("Nightjar", MARKUP))
    generator = random.Random(0)
    cases = [[], *(random_picks(generator) for _ in range(30))]
    seen = shown_in_browser(advgen.explore(catalogue), cases, tmp_path)
    assert MARKUP in seen[0]["fitting"]
    assert 5 < sum(shown["valid"] for shown in seen) < len(cases) - 5

    def words(texts):
        return sorted(text.replace("`", "") for text in texts)

    for facts, shown in zip(cases, seen, strict=True):
        verdict = advgen.check(unquote(shown["download"].partition(",")[2]))
        stated = [
            f"{key}.{value}"
            for option_id in verdict.spec.options
            for key, value in verdict.spec.values(option_id).items()
        ]
        assert sorted([*verdict.spec.options, *stated]) == sorted(facts)
        assert (shown["valid"], shown["markup"]) == (verdict.valid, 0)
        assert words(shown["errors"]) == words(each.message for each in verdict.errors)
        assert words(shown["warnings"]) == words(each.message for each in verdict.warnings)
        if verdict.valid:
            answer = advgen.query(verdict.spec, catalogues=catalogue)
            assert shown["fitting"] == [match.name for match in answer.published]
            assert shown["near"] == [match.name for match in answer.near_misses]
            assert shown["needs"] == [match.reason for match in answer.near_misses]


def test_page_stands_alone_and_overwrites_only_its_own_kind(tmp_path):
    page = tmp_path / "page.html"
    assert run_json("explore", "-o", page) == {"page": str(page)}
    first = page.read_text(encoding="utf-8")
    assert not re.search(r"\bsrc=|<link|@import|url\(|fetch\(", first)
    run("explore", "-o", page)
    assert page.read_text(encoding="utf-8") == first
    page.write_text("my notes")
    assert "not overwritten" in run("explore", "-o", page, code=2).output
    assert page.read_text() == "my notes"
