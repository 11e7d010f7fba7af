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


def pdf_of(lines):
    stream = "BT /F1 10 Tf 14 TL 50 750 Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R /Resources "
        "<< /Font << /F1 << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >> >>",
        f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
    ]
    document, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(document):010} 00000 n \n"
        document += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer\n<< /Size 5 /Root 1 0 R >>\nstartxref\n{len(document)}\n%%EOF\n"
    return (document + table + trailer).encode()
