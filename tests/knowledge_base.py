"""What the tests of the knowledge base share."""

import json

from typer.testing import CliRunner

from advgen.cli import app

PREFIXES = """@prefix ag: <urn:advgen:> .
@prefix attack: <urn:advgen:attack:> .
@prefix dct: <http://purl.org/dc/terms/> .
"""
ENTRY = """attack:ours a ag:PublishedAttack ;
    ag:name "Nightjar" ; ag:alias "NJ-1" ; dct:title "Fooling Cameras at Night" ;
    ag:authors "Ada Example and Bo Sample" ; ag:year 2031 ; ag:summary "Glows." ;
    ag:setting [ ag:task "classification" ; ag:norm "l2" ;
        ag:option ag:scope.universal, ag:imperceptibility.lp, ag:model-knowledge.label-only ] .
"""


def own_catalogue(folder, entries=ENTRY):
    path = folder / "own.ttl"
    path.write_text(PREFIXES + entries, encoding="utf-8")
    return path


def run(*arguments, code=0, stdin=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_json(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)
