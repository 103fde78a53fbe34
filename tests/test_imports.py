"""Imports point one way: no two folders, and no two modules at a package's top, depend on each other."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _unit(module):
    return ".".join(module.split(".")[:2])


def test_there_is_no_circle_of_imports():
    needs = defaultdict(set)
    for path in ROOT.glob("*/lazyllm_*/**/*.py"):
        own = _unit(".".join(path.relative_to(ROOT).with_suffix("").parts[1:])).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_bytes())):  # Those in functions and for type checking count too.
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                needs[own] |= {_unit(name) for name in names if name.startswith("lazyllm_")} - {own}
    assert "lazyllm_runtime.engine" in needs["lazyllm_runtime.planning"]
    TopologicalSorter(needs).prepare()  # Its error names the circle.
