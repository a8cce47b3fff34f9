"""The tests of the docs must fail when a page is wrong."""

import pytest

from tests.docs.commands import unknown_names
from tests.docs.matching import agrees
from tests.docs.pages import anchors, links
from tests.docs.running import differences, scratch

pytestmark = pytest.mark.one_process


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("a   b\n\nc", "a b  \nc\n", True),
        ("a\n...\nd", "a\nb\nc\nd", True),
        ("a\n...\nd", "a\nb\nc", False),
        ("took ... s", "took 3.5 s", True),
        ("a", "a\nb", False),
        ("a\nb", "b\na", False),
        ("2.8959529", "2.8959534", True),
        ("2.8959529", "2.8969529", False),
        ("0.123", "0.124", True),
        ("0.5", "0.6", False),
        ("1.9e-07 ok", "0 ok", True),
        ("1.9e-07", "1.9e-03", False),
        ("1000000 bytes", "1000001 bytes", False),
        ("[-1. 2.]", "[1. 2.]", False),
    ],
)
def test_output_is_compared_up_to_spacing_gaps_and_rounding(shown, printed, expected):
    assert agrees(shown, printed) == expected


def problems(folder, text):
    page = folder / "page.md"
    page.write_text(text.replace("~~~", "```"))
    with scratch(folder):
        return differences(page)


@pytest.mark.parametrize(
    "text",
    [
        "~~~python\nx = 2\n~~~\nSo:\n~~~python\nprint(x)\n~~~\n~~~text\nRESULT\n~~~\n",
        "<!-- file: a.py -->\n~~~python\nprint(2)\n~~~\n~~~console\n$ python a.py\nRESULT\n~~~\n",
        "~~~console\n$ simmesh explain\nsimmesh: error: ...\n$ echo $?\nRESULT\n~~~\n",
    ],
)
@pytest.mark.parametrize("result", ["2", "3"])
def test_stale_output_is_found(tmp_path, text, result):
    assert bool(problems(tmp_path, text.replace("RESULT", result))) == (result == "3")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("~~~python\n1 / 0\n~~~\n", ZeroDivisionError),
        ("~~~console\n$ simmesh verify nothing\n...\n~~~\n", AssertionError),
        ("~~~console\n$ make test\nall fine\n~~~\n", AssertionError),
        ("<!-- needs: luck -->\n~~~python\npass\n~~~\n", AssertionError),
        ("<!-- needs: gpu -->\n~~~python\nnot python at all\n~~~\n", SyntaxError),
    ],
)
def test_code_that_cannot_run_is_found(tmp_path, text, error):
    with pytest.raises(error):
        problems(tmp_path, text)


def test_scripts_are_checked_for_names_that_do_not_exist():
    script = """
        make no-such-target  # make nothing of a comment
        pip install -e '.[mpi,warp]' && python docs/nowhere.py golden/record_all.py
        mpirun -n 4 .venv/bin/simmesh verify --mesh ep=4 \\
            --step 3
        simmesh golden grade a b --json
        simmesh proof
    """
    expected = ["no-such-target", "warp", "docs/nowhere.py", "--step", "proof"]
    assert list(unknown_names(script)) == expected


def test_links_and_headings_are_read(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('# A `b`, c\n# A b c\n[x](a.md#b) ![y](c.svg) `[z](no)`\n\n<img src="d.svg">\n')
    assert links(page) == ["a.md#b", "c.svg", "d.svg"]
    assert anchors(page) == {"a-b-c", "a-b-c-1"}
