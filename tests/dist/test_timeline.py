"""The picture of a rank program: in the terminal, as SVG and in a notebook."""

import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simmesh as sm
from simmesh import dist
from simmesh.testing import meshes
from tests.dist import model
from tests.dist.test_random_programs import spawned
from tests.show.test_pictures import HOSTILE, words_of
from tests.support import ROOT

pytestmark = pytest.mark.one_process


@pytest.fixture(autouse=True, scope="module")
def a_terminal_of_80_columns():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "80")
        yield


def timeline_of(run, *arguments):
    try:
        return run(*arguments).timeline
    except sm.DeadlockError as error:
        return error.timeline


@pytest.mark.parametrize("stages", [1, 2, 3, 6])
def test_a_pipeline_has_the_bubble_of_the_formula(stages):
    example = runpy.run_path(str(ROOT / "examples/ranks/pipeline_1f1b.py"))
    timeline, batches = sm.spawn(example["step"], f"pp={stages}").timeline, len(example["BATCHES"])
    assert timeline.ticks == 3 * (batches + stages - 1)
    assert timeline.idle == pytest.approx((stages - 1) / (batches + stages - 1))
    words = words_of(timeline.svg())
    assert words.count("F0") == words.count("B3") == stages
    assert timeline.svg().count("<title>send(") == 2 * batches * (stages - 1)


def test_a_group_waits_for_its_slowest_rank():
    def program():
        dist.mark("F", ticks=3 if dist.get_rank() == 1 else 1)
        dist.all_reduce(1.0, "tp")
        dist.mark("B")

    assert str(sm.spawn(program, "dp=2,tp=2").timeline).splitlines() == [
        "rank 0  F= ....RB=",
        "               |",
        "rank 1  F======RB=",
        "",
        "rank 2  F=RB=.....",
        "          |",
        "rank 3  F=RB=.....",
        "dp=2,tp=2: 4 ticks, 38% idle",
        "= work  . idle  R all_reduce",
    ]


@pytest.mark.parametrize(("waits_first", "ticks"), [(True, 4), (False, 2)])
def test_an_isend_lets_its_rank_work_on(waits_first, ticks):
    def program():
        if dist.get_rank():
            dist.mark("other", 2)
            return dist.recv(0)
        task = dist.isend(1.0, 1)
        if waits_first:
            task.wait()
        dist.mark("more", 2)
        return task.wait()

    assert sm.spawn(program, "x=2").timeline.ticks == ticks


def test_a_deadlock_shows_where_it_closes():
    def ring():
        dist.send(1, (dist.get_rank() + 1) % 2)

    timeline = timeline_of(sm.spawn, ring, "pp=2")
    where = f"over pp, test_timeline.py:{ring.__code__.co_firstlineno + 1}"
    assert str(timeline).splitlines()[:4] == [
        f"rank 0  ==XX  send(int64 ()) to 1 {where}",
        "          v^",
        f"rank 1  ==XX  send(int64 ()) to 0 {where}",
        "pp=2: 1 tick, then a deadlock",
    ]
    assert f"send(int64 ()) to 0 {where}" in words_of(timeline._repr_html_())
    assert timeline.svg().count("<polygon") == 3  # the cycle's two arrows, and the key's


def test_a_large_program_is_cut_to_its_deadlock():
    def program():
        dist.mark("long", 10_000)
        if dist.get_rank() != 77:
            dist.barrier()

    timeline = timeline_of(sm.spawn, program, "dp=100")
    for picture in (str(timeline), "\n".join(words_of(timeline.svg()))):
        assert "rank 77" in picture and "16 ranks shown, from tick 9,880 to 10,000" in picture


def test_a_long_program_wraps_to_the_terminal():
    text = str(sm.spawn(lambda: [dist.all_reduce(1) for _ in range(100)], "x=2").timeline)
    assert max(map(len, text.splitlines())) <= 80 and text.count("=R") + text.count(" R=") >= 200


def test_labels_are_escaped():
    timeline = sm.spawn(lambda: dist.mark(HOSTILE), sm.ProcessMesh([0], [HOSTILE])).timeline
    assert "<script" not in timeline.svg() and words_of(timeline.svg())


@given(st.data())
def test_any_program_is_legible(data):
    mesh = data.draw(meshes(max_size=4))
    program = data.draw(model.damaged(mesh, data.draw(model.programs(mesh))))
    timeline = timeline_of(spawned, mesh, program)
    names = [f"rank {rank}" for rank in mesh.ranks]
    assert np.isin(names, words_of(timeline.svg())).all()
    assert all(name in str(timeline) for name in names) and 0 <= timeline.idle <= 1
