"""lint-imports checks the order of the packages. This checks the modules inside them."""

import importlib
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp

from tests.support.cli import REPOSITORY


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("sbx", cache_dir=None)
    # A mark loads the handlers only when another host is chosen, and the index loads nothing until asked.
    graph.remove_import(importer="sbx.sandbox.routing", imported="sbx.remote.handlers")
    graph.remove_module("sbx.api")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 100


def test_the_python_inside_shell_scripts_imports_what_exists():
    scripts = [each for folder in ("scripts", ".github") for each in (REPOSITORY / folder).glob("*")]
    text = "".join(each.read_text() for each in scripts if each.is_file() and each.suffix != ".py")
    found = re.findall(r"from (sbx[\w.]*) import (\w+)", text)
    assert found
    assert [name for module, name in found if not hasattr(importlib.import_module(module), name)] == []


def test_the_python_api_loads_an_operation_only_when_it_is_called():
    script = "import sys; from sbx import Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True).split()
    assert [each for each in loaded if each.endswith(".operations")] == ["sbx.programs.operations"]


def test_the_first_help_loads_no_code_for_tasks_or_workspaces():
    command = [sys.executable, "-X", "importtime", "-m", "sbx", "--help"]
    listed = subprocess.run(command, cwd=REPOSITORY, text=True, capture_output=True, check=True).stderr
    loaded = set(re.findall(r"sbx[\w.]+", listed))
    assert "sbx.cli.flags" in loaded
    assert not loaded & {"sbx.tasks.operations", "sbx.workspace.operations"}
