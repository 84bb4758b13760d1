"""`.importlinter` cannot state this rule without also forbidding cycles between whole folders."""

from itertools import combinations

import grimp

from tests.tools import ROOT

PACKAGES = ("scorer", "extproc", "fleetsim", "bench")


def test_no_two_files_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(imports) == sum(len(list((ROOT / package).rglob("*.py"))) for package in PACKAGES)
    pairs = combinations(sorted(imports), 2)
    assert [(one, other) for one, other in pairs if other in imports[one] and one in imports[other]] == []
