"""Imports go down the list of packages, never up."""

import ast
from pathlib import Path

import snugfit

ROOT = Path(snugfit.__file__).parent
LAYERS = [
    "cli",
    "translate",
    "run",
    "methods",
    "rewards",
    "rollout",
    "engine",
    "models",
    "kernels",
    "planner",
    "data",
]
ENTRY_POINTS = {"api", "__init__", "__main__"}


def depth(name):
    """Single modules at the top, such as `config`, are below every package."""
    return 0 if name in ENTRY_POINTS else LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_no_package_imports_one_above_it():
    upward = []
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("snugfit."):
                imported = node.module.split(".")[1]
                if depth(imported) < depth(own):
                    upward.append(f"{path.relative_to(ROOT)} imports {node.module}")
    assert upward == []
