"""The client's modules import each other in one direction only."""

import ast
import graphlib
from pathlib import Path

import gradserve

PACKAGE = Path(gradserve.__file__).parent


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def imports_of(path, modules):
    """The modules that a file imports anywhere, inside functions too."""
    imported = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import."
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.add(submodule if submodule in modules else node.module)
    return imported


def test_there_is_no_import_cycle():
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    graph = {name: imports_of(path, paths) for name, path in paths.items()}
    assert "gradserve.drawing" in graph["gradserve.notebook"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises, and names the cycle.
