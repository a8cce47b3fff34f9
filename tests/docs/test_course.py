"""Every solution passes, every unsolved exercise fails, and the pictures are today's."""

import re
import runpy
import shutil
from pathlib import Path

import nbformat
import pytest

import simmesh as sm
from tests.docs.pages import PAGES, ROOT, blocks, links
from tests.docs.running import run_command, scratch

pytestmark = pytest.mark.one_process

COURSE = ROOT / "docs" / "course"
NUMBERS = sorted(int(page.name.partition("_")[0]) for page in COURSE.glob("[0-9]*.md"))


@pytest.fixture(autouse=True)
def in_scratch(tmp_path):
    with scratch(tmp_path):
        yield


def source(folder, number):
    (file,) = COURSE.glob(f"{folder}/{number}_*.py")
    return file.read_text()


def grade(number, text):
    Path("answer.py").write_text(text)
    return run_command(f"python docs/course/grade.py {number} answer.py")


def code_words(text):
    """Its placements, and the names that it takes from simmesh."""
    return set(re.findall(r'(?:(?<=")[SRP][\w,/]*(?=")|(?<=sm\.)\w+|(?<=dist\.)\w+)', text))


def test_there_are_ten_lessons():
    assert list(range(1, 11)) == NUMBERS


@pytest.mark.parametrize("number", NUMBERS)
def test_the_solution_passes_and_the_exercise_does_not(number):
    status, printed = grade(number, source("solutions", number))
    assert (status, printed[:7]) == (0, "Solved:"), printed
    status, printed = grade(number, source("exercises", number))
    assert (status, printed[:8]) == (1, "Not yet."), printed
    answer = code_words(source("solutions", number)) - code_words(source("exercises", number))
    said = re.sub(".* bytes: .*", "", printed)  # a trace shows only what the exercise does now
    assert not answer & set(re.findall(r"[\w,/]*\w", said)), "that is no hint"


@pytest.mark.parametrize(
    ("number", "right", "wrong", "complaint"),
    [
        (1, '"S0,S1/3"', '"S0,S1"', "the wrong part of QKV"),
        (1, '"R,S0"', '"R,S1"', "axis 1 is out of range"),
        (2, "axis=0", "axis=1", "The result on rank 0 is off"),
        (3, 'UP = "S1"', 'UP = "R"', "no room"),
        (3, "reshard(y,", 'reshard(sm.reshard(y, mesh, "R"),', "sends 3,072 bytes"),
        (4, '"P,P"', '"P,R"', "grad.gain on rank 0 is off"),
        (5, "split_factor=2", "", "may send 38,000"),
        (6, "0.9", "0.8", "The velocity on rank 0 is off"),
        (
            7,
            'sm.ExpertParallel("ep").apply(model, mesh)',
            "sm.parallelize(model, None, mesh)",
            "holds",
        ),
        (7, ", capacity_factor=1.0", "", "keep the capacity"),
        (8, 'reduce_scatter(grad, "dp")', 'reduce_scatter(grad, "dp") / 4', "gradient on rank 0"),
        (8, "scatter(grad,", "scatter(dist.all_reduce(grad) / 4,", "may send 3,100"),
        (9, "ids[1:], IGNORE)[positions]", "ids[positions][1:], IGNORE)", "has the labels"),
        (9, "chunks[-1 - rank]", "chunks[rank + size]", "[18, 26, 34] pairs"),
        (9, "chunks[-1 - rank]", "chunks[rank]", "each token once"),
        (9, "total / count", 'dist.all_reduce(counted.mean(), op="avg")', "The loss is off"),
        (
            10,
            "    grads = {",
            '    dist.all_reduce(dscaled, "tp")\n    grads = {',
            "may send 7,000",
        ),
    ],
)
def test_a_near_miss_fails_for_its_own_reason(number, right, wrong, complaint):
    assert right in source("solutions", number)
    status, printed = grade(number, source("solutions", number).replace(right, wrong))
    assert status == 1 and complaint in printed, printed


@pytest.mark.parametrize(
    ("right", "wrong", "tensor", "cause"),
    [
        ("6, axis=1)[tp::3]", "6, axis=1)[2 * tp : 2 * tp + 2]", "projected", "shard_order"),
        ('dist.all_reduce(grads["scale"], "tp")', 'grads["scale"]', "grad.scale", "unreduced"),
        (", total)", ", total / 2)", "grad.down", "scaled"),
    ],
)
def test_check_names_each_bug_of_the_hunt(right, wrong, tensor, cause):
    grade(10, source("solutions", 10).replace(right, wrong))
    dump = ("build/bug_hunt/reference.safetensors", "build/bug_hunt/ranks")
    first = sm.check(*dump, layout=COURSE / "exercises" / "10_layout.toml").first
    assert (first.name, first.cause) == (tensor, cause)


def test_the_notebooks_have_the_code_of_the_pages_and_keep_a_readers_changes():
    shutil.copytree(COURSE, "copy/docs/course", ignore=shutil.ignore_patterns("*.ipynb"))
    Path("copy/docs/course/1_placements.ipynb").write_text("mine")
    status, printed = run_command("python copy/docs/course/notebooks.py")
    assert status == 0 and printed.count("wrote") == len(NUMBERS) - 1
    assert Path("copy/docs/course/1_placements.ipynb").read_text() == "mine"
    for page in sorted(set(COURSE.glob("[0-9]*.md")) - {COURSE / "1_placements.md"}):
        notebook = nbformat.read(f"copy/docs/course/{page.stem}.ipynb", 4)
        nbformat.validate(notebook)
        start, *cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
        assert start.endswith(f"%cd -q {Path('copy').resolve()}")
        for cell, block in zip(
            cells, [b for b in blocks(page) if b.language in ("python", "console")], strict=True
        ):
            code = block.code.strip()
            assert cell == code or (cell.startswith("!") and code.startswith(f"$ {cell[1:20]}"))
        prose = "".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
        assert "```text" not in prose and not re.search(r"\(\d+_\w+\.md", prose)


def test_the_pictures_are_up_to_date_and_all_in_use():
    def visible(picture):  # a tooltip has an error's digits, which differ between CPUs
        return re.sub("<title>.*?</title>", "", picture)

    drawn = runpy.run_path(str(COURSE / "draw.py"))["pictures"]()
    files = set((ROOT / "docs").rglob("*.svg"))
    assert files == {COURSE / "pictures" / name for name in drawn}
    stale = [f.name for f in files if visible(f.read_text("utf-8")) != visible(drawn[f.name])]
    assert not stale, "draw them again: python docs/course/draw.py"
    assert files <= {(page.parent / link).resolve() for page in PAGES for link in links(page)}
