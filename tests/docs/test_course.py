"""Every solution passes, every unsolved exercise fails, and the pictures are today's."""

import re
import runpy
from pathlib import Path

import pytest

import simmesh as sm
from tests.docs.pages import PAGES, ROOT, links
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


def test_there_are_eight_lessons():
    assert list(range(1, 9)) == NUMBERS


@pytest.mark.parametrize("number", NUMBERS)
def test_the_solution_passes_and_the_exercise_does_not(number):
    status, printed = grade(number, source("solutions", number))
    assert (status, printed[:7]) == (0, "Solved:"), printed
    status, printed = grade(number, source("exercises", number))
    assert (status, printed[:8]) == (1, "Not yet."), printed


@pytest.mark.parametrize(
    ("number", "right", "wrong", "complaint"),
    [
        (1, '"S0,S1/3"', '"S0,S1"', "the wrong part of QKV"),
        (1, '"R,S0"', '"R,S1"', "axis 1 is out of range"),
        (2, "axis=0", "axis=1", "The result: "),
        (3, 'UP = "S1"', 'UP = "R"', "no room"),
        (3, "reshard(y,", 'reshard(sm.reshard(y, mesh, "R"),', "sends 3,072 bytes"),
        (4, '"P,P"', '"P,R"', "grad.gain: "),
        (5, "split_factor=2", "", "may send 38,000"),
        (6, "0.9", "0.8", "The velocity: "),
        (
            7,
            'sm.ExpertParallel("ep").apply(model, mesh)',
            "sm.parallelize(model, None, mesh)",
            "holds",
        ),
        (7, ", capacity_factor=1.0", "", "keep the capacity"),
        (8, "    grads = {", '    yield "tp", dscaled\n    grads = {', "may send 7,000"),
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
        ('yield "tp", grads', "grads", "grad.scale", "unreduced"),
        (", total)", ", total / 2)", "grad.down", "scaled"),
    ],
)
def test_check_names_each_bug_of_the_hunt(right, wrong, tensor, cause):
    grade(8, source("solutions", 8).replace(right, wrong))
    dump = ("build/bug_hunt/reference.safetensors", "build/bug_hunt/ranks")
    first = sm.check(*dump, layout=COURSE / "exercises" / "8_layout.toml").first
    assert (first.name, first.cause) == (tensor, cause)


def test_the_pictures_are_up_to_date_and_all_in_use():
    def visible(picture):  # a tooltip has an error's digits, which differ between CPUs
        return re.sub("<title>.*?</title>", "", picture)

    drawn = runpy.run_path(str(COURSE / "draw.py"))["pictures"]()
    files = set((ROOT / "docs").rglob("*.svg"))
    assert files == {COURSE / "pictures" / name for name in drawn}
    stale = [f.name for f in files if visible(f.read_text("utf-8")) != visible(drawn[f.name])]
    assert not stale, "draw them again: python docs/course/draw.py"
    assert files <= {(page.parent / link).resolve() for page in PAGES for link in links(page)}
