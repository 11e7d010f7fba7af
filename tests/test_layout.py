"""The shape of the source tree. `make lint` checks its layers, with import-linter."""

from collections import Counter

import grimp
import networkx
import pytest

MAX_MODULES = 15


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("advgen", cache_dir=None)


def test_import_linter_sees_the_linked_folders(imports):
    for folder in "ontology", "synthesizer", "templates", "generated":
        assert imports.find_descendants(f"advgen.{folder}")


def test_no_folder_holds_too_many_modules(imports):
    modules = [name for name in imports.modules if not imports.find_children(name)]
    sizes = Counter(name.rpartition(".")[0] for name in modules)
    assert {folder: size for folder, size in sizes.items() if size > MAX_MODULES} == {}


def test_no_import_cycle_passes_through_an_init_file(imports):
    """import-linter compares siblings only, so it misses a package that its own module imports."""
    graph = networkx.DiGraph(
        {name: list(imports.find_modules_directly_imported_by(name)) for name in imports.modules}
    )
    assert [each for each in networkx.strongly_connected_components(graph) if len(each) > 1] == []
