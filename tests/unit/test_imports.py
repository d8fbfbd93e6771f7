"""lint-imports checks the order of the packages. This checks the modules inside them."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("sbx", cache_dir=None)
    # A mark loads the handlers only when another host is chosen, and the index loads nothing until asked.
    graph.remove_import(importer="sbx.sandbox.routing", imported="sbx.remote.handlers")
    graph.remove_module("sbx.api")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 100
