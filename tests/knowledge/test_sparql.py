"""SPARQL gives right answers, stays inside the graph, and ends."""

import http.server
import threading

import psutil
import pytest
from knowledge_base import own_catalogue, run_json

import advgen
from advgen.knowledge.catalogue.lookup import load_catalogue
from advgen.knowledge.graph import sparql, sparql_worker
from advgen.knowledge.graph.exports import whole_graph


def test_sparql_agrees_with_the_entries():
    text = "SELECT DISTINCT ?name { ?a ag:name ?name ; ag:setting/ag:option ag:scope.universal }"
    expected = [
        [entry.name]
        for entry in load_catalogue()
        if any("scope.universal" in setting.options for setting in entry.settings)
    ]
    assert sorted(run_json("query", "--sparql", text)["rows"]) == sorted(expected)
    built = advgen.sparql("CONSTRUCT WHERE { attack:pgd ag:year ?year }")
    assert built.rows == [["attack:pgd", "ag:year", 2017]]
    assert run_json("query", "--sparql", "ASK { ?a ag:year 1999 }", code=1) == {"answer": False}


def test_sparql_neither_writes_nor_reaches_out(tmp_path):
    requests = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def handle(self):
            requests.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, file = f"<http://127.0.0.1:{server.server_port}/>", own_catalogue(tmp_path).as_uri()
        service = f"SERVICE SILENT {url} {{ ?s ?p ?o }}"
        refused = {
            f"SELECT * {{ {service} }}": "SERVICE is refused",
            f"SELECT * {{ {service.replace('SER', 'ser')} }}": "SERVICE is refused",
            f"ASK {{ OPTIONAL {{ SELECT * {{ FILTER NOT EXISTS {{ {service} }} }} }} }}": "SERVICE",
            f"SELECT * {{ ?s ?p ?o }} ORDER BY (EXISTS {{ {service} }})": "SERVICE is refused",
            f"SELECT * FROM {url} {{ ?s ?p ?o }}": "FROM is refused",
            f"DESCRIBE ?s FROM NAMED <{file}> {{ ?s ?p ?o }}": "FROM is refused",
            f"SELECT * {{ \\u0053{service[1:]} }}": "SERVICE is refused",
            f"CONSTRUCT FROM {url} WHERE {{ ?s ?p ?o }}": "FROM is refused",
            f"SELECT * {{ GRAPH {url} {{ ?s ?p ?o }} }}": "failed",
            f"LOAD {url}": "only reads",
            f"ASK {{}} ; LOAD {url}": "only reads",
            f"LOAD <{file}>": "only reads",
            "DELETE WHERE { ?s ?p ?o }": "only reads",
        }
        graph = whole_graph()
        try:
            for text, message in refused.items():
                with pytest.raises(ValueError, match=message):
                    sparql_worker.answer(text, graph)
            assert sparql_worker.answer(f"DESCRIBE {url}", graph)["rows"] == []
            assert "SERVICE" in run_json("query", "--sparql", next(iter(refused)), code=2)["error"]
        finally:
            server.shutdown()
    assert not requests
    assert sparql_worker.answer('ASK { FILTER("SERVICE FROM" != "") }', graph) == {"answer": True}


@pytest.mark.parametrize(
    "text",
    [
        "SELECT (COUNT(*) AS ?n) { ?a ?b ?c . ?d ?e ?f . ?g ?h ?i }",
        "SELECT (COUNT(*) AS ?n) { ?a ((ag:option|^ag:option)*)* ?b }",
        f'ASK {{ FILTER(REGEX("{"a" * 60}b", "^(a+)+$")) }}',
    ],
    ids=["cross-join", "path", "regex"],
)
def test_slow_query_is_stopped_and_leaves_nothing_running(text, monkeypatch):
    monkeypatch.setattr(sparql, "MAX_SECONDS", 0.3)
    before = psutil.Process().children()
    assert "limit of 0.3 seconds" in run_json("query", "--sparql", text, code=2)["error"]
    assert psutil.Process().children() == before


def test_large_query_is_stopped(monkeypatch):
    monkeypatch.setattr(sparql, "MAX_MEGABYTES", 150)
    doublings = " ".join(f"BIND(CONCAT(?v{i}, ?v{i}) AS ?v{i + 1})" for i in range(28))
    before = psutil.Process().children()
    with pytest.raises(ValueError, match="150 MB of memory"):
        advgen.sparql(f'SELECT (STRLEN(?v28) AS ?n) {{ BIND("ab" AS ?v0) {doublings} }}')
    assert psutil.Process().children() == before
    with pytest.raises(ValueError, match="100,000 characters"):
        advgen.sparql("ASK {}" + " " * 100_000)


def test_cross_join_with_a_limit_is_answered():
    assert len(advgen.sparql("SELECT * { ?a ?b ?c . ?d ?e ?f } LIMIT 3").rows) == 3
