"""What the manual says of the code as a whole."""

import ast
import re

import pytest

import kernels_cupy
import simmesh as sm
from tests.support import ROOT

pytestmark = pytest.mark.one_process

LAYERS = """
    version layout comm tensor dist nn optim moe parallel formats models compare capture dumps
    training conformance testing show cli
"""


@pytest.mark.parametrize(
    "package", [sm, sm.dist, sm.nn, sm.optim, sm.moe, sm.models, sm.testing, kernels_cupy]
)
def test_the_reference_lists_every_public_name(package):
    listed = set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text()))
    assert [name for name in package.__all__ if name not in listed] == []
    assert all(getattr(package, name) for name in package.__all__)


def test_the_architecture_names_files_that_exist_and_a_path_that_fits_a_weekend():
    page = (ROOT / "docs/architecture.md").read_text()

    def files(text):
        names = re.findall(r"`([\w/]+\.py)`", text)
        return {ROOT / ("" if name.startswith("tests/") else "simmesh") / name for name in names}

    assert [path for path in files(page) if not path.exists()] == []
    reading = files(page.partition("## A weekend's reading")[2].partition("\n## ")[0])
    assert 2000 < sum(len(path.read_text().splitlines()) for path in reading) < 5000


def imported_packages(path):
    """Every part of simmesh that a file names in an import, wherever that stands."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path}: a relative import"
            source = [node.module] if isinstance(node, ast.ImportFrom) else []
            for alias in node.names:
                top, *rest = ".".join([*source, alias.name]).split(".")
                if top == "simmesh":
                    yield rest[0] if rest else top


def test_a_package_imports_only_from_those_above_it():
    order = LAYERS.split()
    for path in ROOT.glob("simmesh/*/**/*.py"):
        own = path.relative_to(ROOT).parts[1]
        allowed = order[: order.index(own) + 1]
        assert set(imported_packages(path)) <= set(allowed), path
