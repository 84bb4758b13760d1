"""The rules of the source tree that `.importlinter` cannot state."""

import ast
from collections import Counter, defaultdict
from itertools import combinations

import grimp

from tests.tools import ROOT

PACKAGES = ("scorer", "extproc", "fleetsim", "bench")
SOURCES = sorted(path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
MAX_MODULES = 15


def test_no_two_files_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    assert len(graph.modules) == len(SOURCES)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    pairs = combinations(sorted(imports), 2)
    assert [(one, other) for one, other in pairs if other in imports[one] and one in imports[other]] == []


def test_no_folder_has_too_many_modules():
    counts = Counter(str(path.parent) for path in SOURCES if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > MAX_MODULES} == {}


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in SOURCES:
        for node in ast.parse((ROOT / path).read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
