"""SPARQL queries over the whole graph, within limits on time and memory.

The cost of a query cannot be told from its text, and a thread cannot be stopped inside a regular
expression. Each query therefore runs in a process of its own, `sparql_worker`.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from subprocess import PIPE
from typing import Any

import psutil

from advgen.knowledge.catalogue.lookup import Catalogues, load_catalogue, own_files

MAX_SECONDS = 10
MAX_MEGABYTES = 1000
MAX_CHARACTERS = 100_000
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[Any]]


def sparql(text: str, catalogues: Catalogues = ()) -> Table | bool:
    """Run a SELECT, ASK, CONSTRUCT or DESCRIBE query. The ontology's prefixes are declared.

    Raises ValueError if the query is invalid, or takes more than 10 seconds or 1000 MB.
    """
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"a SPARQL query may have at most {MAX_CHARACTERS:,} characters")
    files = own_files(catalogues)
    load_catalogue(files)  # a mistake in a catalogue is raised here, as a CatalogueError
    request = {"text": text, "catalogues": list(map(str, files)), "seconds": MAX_SECONDS}
    reply = json.loads(_run_worker(json.dumps(request).encode()))
    if "error" in reply:
        raise ValueError(reply["error"])
    return reply["answer"] if "answer" in reply else Table(**reply)


def _run_worker(request: bytes) -> bytes:
    # The worker imports from where this process does, and not from the current folder (-P).
    command = [sys.executable, "-P", "-m", "advgen.knowledge.graph.sparql_worker"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile() as file:
        file.write(request)
        file.seek(0)
        worker = subprocess.Popen(command, stdin=file, stdout=PIPE, stderr=PIPE, env=environment)
    with worker:
        try:
            reply, errors = _output_within_memory_limit(worker)
        finally:
            worker.kill()
    if worker.returncode == 0:
        return reply
    if b"Timeout (" in errors:  # as faulthandler begins its report
        raise _stopped_at(f"{MAX_SECONDS} seconds")
    raise RuntimeError(f"the SPARQL worker failed:\n{errors.decode(errors='replace')}")


def _output_within_memory_limit(worker: "subprocess.Popen[bytes]") -> tuple[bytes, bytes]:
    """Memory is watched from outside, since rdflib can take a MemoryError for an unbound value."""
    while _megabytes(worker.pid) <= MAX_MEGABYTES:
        with suppress(subprocess.TimeoutExpired):
            return worker.communicate(timeout=_POLL_SECONDS)
    raise _stopped_at(f"{MAX_MEGABYTES} MB of memory")


def _stopped_at(limit: str) -> ValueError:
    return ValueError(
        f"the SPARQL query was stopped at the limit of {limit}. Check that its triple patterns"
        " share variables, or add a LIMIT. For a heavier query, load the output of"
        " `advgen query --export turtle` into a triple store."
    )


def _megabytes(pid: int) -> float:
    try:
        process = psutil.Process(pid)
        # On Windows, the Python of a virtual environment is a launcher with one child.
        return sum(each.memory_info().rss for each in [process, *process.children()]) / 1e6
    except psutil.Error:  # it has just ended
        return 0
