"""Imports run one way: down the list of folders in docs/code.md."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

# Those of one rank never import each other.
RANKS = "weights studies tuning knee reports sweeps kernels clamp,ngpt runs support adam"
RANK = {name: rank for rank, names in enumerate(RANKS.split()) for name in names.split(",")}
SCRIPTS = {path.stem for path in ROOT.glob("*.py")}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", RANK)
def test_a_part_imports_only_from_those_below_it(part):
    paths = [*ROOT.glob(f"normlab/{part}.py"), *ROOT.glob(f"normlab/{part}/**/*.py")]
    assert paths
    for path in paths:
        for top, *inner in imported_by(path):
            assert top not in SCRIPTS, path
            if top == "normlab" and inner[0] != part:
                assert RANK[inner[0]] > RANK[part], f"{path} imports {inner[0]}"


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions, and those only for type checkers, count too."""
    paths = {}
    for path in ROOT.glob("normlab/**/*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        paths[name.removesuffix(".__init__")] = path
    graph = {}
    for name, path in paths.items():
        imported = [".".join(parts) for parts in imported_by(path)]
        graph[name] = {one if one in paths else one.rpartition(".")[0] for one in imported}
    graphlib.TopologicalSorter(graph).prepare()  # which raises at a cycle


def test_the_docs_show_every_folder_of_the_package():
    page = (ROOT / "docs/code.md").read_text()
    for path in ROOT.glob("normlab/**/__init__.py"):
        assert f"{path.parent.name}/" in page, path.parent


def test_importing_the_package_loads_no_slow_library():
    slow = "{'torch', 'numpy', 'pandas', 'tyro'}"
    check = f"import sys, normlab; assert 'fast' in dir(normlab) and not {slow} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_every_part_has_a_rank():
    parts = {path.relative_to(ROOT).parts[1] for path in ROOT.glob("normlab/**/*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*RANK, "__init__"}


def test_a_script_beside_a_clone_named_normlab_finds_the_package():
    Path("normlab").mkdir()
    Path("mine.py").write_text("import normlab; normlab.require")
    subprocess.run([sys.executable, "-E", "mine.py"], check=True)
