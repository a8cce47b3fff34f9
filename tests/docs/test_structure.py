"""What the manual says of the code as a whole."""

import ast
import re

import pytest

import kernels_cupy
import simmesh as sm
from tests.support import ROOT

pytestmark = pytest.mark.one_process

LAYERS = [
    "layout",
    "comm",
    "tensor",
    "nn optim",
    "moe",
    "parallel",
    "formats",
    "models",
    "compare",
    "capture",
    "dumps",
    "training",
    "conformance",
    "testing",
    "show cli",
]


@pytest.mark.parametrize(
    "package", [sm, sm.nn, sm.optim, sm.moe, sm.models, sm.testing, kernels_cupy]
)
def test_the_reference_lists_every_public_name(package):
    listed = set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text()))
    assert [name for name in package.__all__ if name not in listed] == []
    assert all(getattr(package, name) for name in package.__all__)


def test_a_package_imports_only_from_those_above_it():
    depth = {name: n for n, names in enumerate(LAYERS) for name in names.split()}
    for path in ROOT.glob("simmesh/*/**/*.py"):
        tree, own = ast.parse(path.read_text()), path.relative_to(ROOT).parts[1]
        reprs = [n for n in ast.walk(tree) if getattr(n, "name", "") == "_repr_html_"]
        exempt = {inner for node in reprs for inner in ast.walk(node)}
        for node in set(ast.walk(tree)) - exempt:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("simmesh."):
                assert depth[node.module.split(".")[1]] <= depth[own], f"{path}: {node.module}"
