"""The lines that the Apex drop-in keeps to. They are read from its source, since import-linter cannot see it."""

import ast
import graphlib

from support import ROOT

from torchweld import _interop

SOURCE = ROOT / "apex-compat" / "src"
TREES = {
    ".".join(file.relative_to(SOURCE).with_suffix("").parts): ast.parse(file.read_text())
    for file in SOURCE.rglob("*.py")
}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_it_imports_the_names_of_interop_and_nothing_else_that_is_private():
    imported = {name for tree in TREES.values() for name in imports_of(tree)}
    private = {name for name in imported if name.startswith("torchweld.") and "._" in name}
    assert private == {f"torchweld._interop.{name}" for name in _interop.__all__}


def test_its_modules_import_each_other_one_way():
    needs = {
        module: {part for name in imports_of(tree) for part in (name, name.rpartition(".")[0])} & TREES.keys()
        for module, tree in TREES.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(TREES)


def test_it_issues_no_dense_product_of_its_own():
    products = {"mm", "bmm", "matmul", "addmm", "addmm_", "_addmm_activation"}
    issuing = [
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.MatMult) or (isinstance(node, ast.Attribute) and node.attr in products)
    ]
    assert issuing == []
