"""The cache saves work, and no state of its folder changes an answer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from advgen.knowledge import cache, indexing
from advgen.knowledge.cache import Cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ADVGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_text("one")
    return tmp_path / "source"


def test_result_is_reused_until_an_input_or_advgen_changes(folder, source, monkeypatch):
    calls = []
    cached = Cached("probe", lambda: calls.append(1) or source.read_text(), [source])
    assert (cached.get(), cached.get(), len(calls)) == ("one", "one", 1)
    source.write_text("two")
    assert (cached.get(), cached.get(), len(calls)) == ("two", "two", 2)
    monkeypatch.setattr(cache, "_package_digest", lambda: "another release")
    assert (cached.get(), len(calls)) == ("two", 3)
    assert list(folder.iterdir()) == [cached.path]


def test_damaged_file_is_replaced(folder, source):
    cached = Cached("probe", source.read_text, [source])
    cached.get()
    whole = cached.path.read_bytes()
    for damaged in whole.replace(b"one", b"six"), whole[:-2], b"\xff", b"":
        cached.path.write_bytes(damaged)
        assert cached.get() == "one"
        assert cached.path.read_bytes() == whole


def test_folder_that_cannot_be_written_only_stops_indexing(folder, source):
    folder.write_text("a file, so that no folder can be made here")
    assert Cached("probe", source.read_text, [source]).get() == "one"
    with pytest.raises(SystemExit, match="ADVGEN_CACHE_DIR"):
        indexing.main()


def test_parallel_writers_leave_one_whole_file(folder):
    writers = [Cached("probe", lambda: "x" * 500_000) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(Cached.get, writers)) == {"x" * 500_000}
    assert writers[0].is_stored()
    assert list(folder.iterdir()) == [writers[0].path]


def test_indexing_fills_the_cache(folder, capsys):
    indexing.main()
    assert indexing.BUILT_IN.is_stored() and indexing.OUTLINE.is_stored()
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(map(str, folder.iterdir()))
