"""The shape of the project, and that its documentation runs."""

import ast
import contextlib
import doctest
import importlib
import math
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import sympy
import torch

from primrefs import compiler, meta, oracle, prims, refs

ROOT = Path(__file__).parent.parent
LAYERS = ["meta", "prims", "refs", "compiler", "oracle", "tools"]
SOURCES = sorted(
    path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")
)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_imports_run_one_way():
    for path in SOURCES:
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
                names = [node.module.split(".")[0]] if node.module else [x.name for x in node.names]
                assert all(LAYERS.index(name) <= LAYERS.index(path.parts[0]) for name in names), (
                    path
                )


def test_every_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(["primrefs", *path.parent.parts]) for path in SOURCES}
    assert all((ROOT / layer / "py.typed").exists() for layer in LAYERS)


def test_there_are_at_most_sixteen_prims():
    assert len(prims.PRIMS) <= 16


def test_importing_changes_nothing_in_torch(tmp_path):
    code = """
import sys, torch
from primrefs import compiler, meta, prims, refs
assert "torch._dynamo" not in sys.modules and "triton" not in sys.modules
assert torch.linalg.vector_norm(torch.tensor([3e25, 4e25])).isinf()
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


@pytest.mark.parametrize("path", [p for p in SOURCES if ">>>" in (ROOT / p).read_text()], ids=str)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(["primrefs", *path.with_suffix("").parts]))
    modules = {"torch": torch, "math": math, "sympy": sympy, "np": np}
    layers = {"meta": meta, "prims": prims, "refs": refs, "compiler": compiler, "oracle": oracle}
    assert not doctest.testmod(module, extraglobs=modules | layers).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    if "@ref" in code:  # it registers a ref, which other tests must not see
        subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    else:
        with contextlib.chdir(tmp_path):
            exec(compile(code, str(page), "exec"), {"__name__": page.stem})
