"""The README and every page under docs/: the code runs, prints what is shown, and links resolve."""

import re
import tomllib
from urllib.parse import unquote

import pytest

from tests.docs.commands import unknown_names
from tests.docs.pages import PAGES, ROOT, anchors, blocks, links, name_of
from tests.docs.running import differences, scratch

pytestmark = pytest.mark.one_process
every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)

LANGUAGES = {"python", "console", "sh", "text", "toml", "json", "cuda", "ini", "yaml", "make", ""}


@every_page
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path):
    with scratch(tmp_path):
        wrong = differences(page)
    assert not wrong, wrong


@every_page
def test_blocks_that_do_not_run_name_what_exists(page):
    kernels = " ".join(" ".join(p.read_text().split()) for p in ROOT.glob("kernels_cupy/*.cu*"))
    for block in blocks(page):
        where = f"{name_of(page)}:{block.line}"
        assert block.language in LANGUAGES, f"{where}: no test reads {block.language} blocks"
        if block.language == "sh":
            assert not list(unknown_names(block.code)), where
        elif block.language == "toml":
            assert tomllib.loads(block.code), where
        elif block.language == "cuda":
            assert " ".join(block.code.split()) in kernels, f"{where}: the kernel has changed"


@every_page
def test_relative_links_resolve(page):
    for link in links(page):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or target.suffix != ".md" or anchor in anchors(target), link
