"""Pictures and pages: well formed, complete, with no text cut off or on top of other text."""

import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given

import simmesh as sm
from simmesh.cli.main import main
from simmesh.compare.finding import Finding
from simmesh.dumps.report import CheckReport
from simmesh.show import layout_figures, run_figures, svg
from simmesh.show.page import write_check_page, write_verify_page
from simmesh.training.report import Mismatch, Report
from tests.show.layouts import reshards

pytestmark = pytest.mark.one_process

HOSTILE = '</title></svg><script>alert("x")</script><img src=x onerror=1>&amp;\x1b\udcff'


def texts(node, x=0.0, y=0.0):
    """Each text, with its left, top, right and bottom in a font of the usual 0.6 em."""
    dx, dy = map(float, re.findall(r"-?[\d.]+", node.get("transform", "0 0")))
    if node.tag.endswith("text"):
        size, base = float(node.get("font-size")), y + float(node.get("y"))
        yield node.text, x, base - 0.8 * size, x + 0.6 * size * len(node.text), base + 0.2 * size
    for child in node:
        yield from texts(child, x + dx, y + dy)


def words_of(picture):
    """The picture's words, once they are known to be legible."""
    root = ElementTree.fromstring(picture)
    found, width, height = list(texts(root)), float(root.get("width")), float(root.get("height"))
    assert not re.search(r'="[^"]*(nan|inf)\b', picture)
    for words, left, top, right, bottom in found:
        assert 0 <= left <= right <= width and 0 <= top <= bottom <= height, words
    for a, b in combinations(found, 2):
        assert a[3] <= b[1] or b[3] <= a[1] or a[4] <= b[2] or b[4] <= a[2], (a, b)
    return [entry[0] for entry in found]


@given(reshards())
def test_any_layout_and_reshard_is_legible(pair):
    dtype, first = np.dtype("float32"), f"r{pair[0].mesh.ranks[0]}"
    for figure in (
        layout_figures.layout_figure(pair[0], dtype),
        layout_figures.reshard_figure(*pair, dtype),
    ):
        assert first in words_of(svg.document(figure, ""))


def test_a_miniature_fills_the_part_that_its_rank_holds():
    picture = sm.shard_tensor(np.zeros((5, 2)), "x=4", "S0")._repr_html_()
    boxes = re.findall(r'd="M0.0 ([\d.]+)h28.0v([\d.]+)h[^>]*fill="(#[^f]\w+|#f7b37a)"', picture)
    assert [(float(top) / 14, float(height) / 14) for top, height, _ in boxes] == [
        (0, 2),
        (2, 2),
        (4, 1),
    ]
    assert "empty" in words_of(picture)


def routed(n_token, n_expert, mesh):
    sm.seed(0)
    gate = sm.moe.TopKGate(4, n_expert, capacity_factor=0.75)
    layer = sm.moe.MoELayer(4, [sm.nn.Linear(4, 4) for _ in range(n_expert)], gate)
    sm.ExpertParallel().apply(layer, sm.ProcessMesh.parse(mesh))
    with sm.trace() as log:
        layer(np.random.default_rng(0).standard_normal((n_token, 4), dtype=np.float32))
    return layer.routing, log


@pytest.mark.parametrize("case", [(8, 4, "dp=2,ep=2"), (0, 2, "ep=2"), (500, 64, "ep=4")])
def test_routing_shows_load_and_drops(case):
    routing, log = routed(*case)
    words = words_of(routing._repr_html_())
    busiest = int(np.argmax(routing.drops_by_expert))
    assert f"expert {busiest}" in words
    assert any(
        word.startswith(f"{routing.dropped.sum():,} of {2 * case[0]:,} slots") for word in words
    )
    assert (f"+{routing.drops_by_expert[busiest]} dropped" in words) == bool(case[0])
    assert words_of(log._repr_html_()).count("all_to_all") == log.counts()["all_to_all"]


def test_drawing_never_communicates(monkeypatch):
    routing, log = routed(8, 4, "ep=2")
    tensors = [sm.shard_tensor(np.ones((4, 4)), "a=2,b=2", "P,S1"), sm.to_tensor(1.0)]
    for looking in ("numpy", "locals"):
        monkeypatch.delattr(type(tensors[0].value), looking)
    with sm.trace() as drawing:
        for thing in (routing, log, *tensors, sm.ProcessMesh.parse("a=64,b=64"), drawing):
            assert words_of(thing._repr_html_())
    assert not drawing.collectives


def test_a_long_trace_is_added_up():
    with sm.trace() as log:
        for _ in range(100):
            sm.reshard(sm.shard_tensor(np.ones(2), "dp=2", "S0"), "dp=2", "R")
    assert words_of(log._repr_html_())[1:] == ["dp", "all_gather", "1,600 bytes", "100 calls"]


@pytest.mark.parametrize(
    "losses", [[1.0], [0.0, 0.0], [math.nan], [1.0, math.inf, 2.0], [-1e308, 1e308], [*range(999)]]
)
def test_any_losses_can_be_plotted(losses):
    words = words_of(svg.document(run_figures.loss_figure(losses, losses), ""))
    assert any("not finite" in word for word in words) == (not all(map(math.isfinite, losses)))


def test_the_error_map_marks_the_wrong_ranks():
    errors = {0: 0.0, 1: 0.9, 2: math.nan}
    finding = Finding("w", False, "S0", 5.0, 1.0, "scaled", ranks=(2,), rank_errors=errors)
    picture = svg.document(run_figures.error_map([finding], sm.ProcessMesh.parse("x=4")), "")
    states = re.findall(r'class="f-(\w+)"><title>rank (\d)', picture)
    assert states == [("good", "0"), ("near", "1"), ("bad", "2"), ("card", "3")]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.attributes, self.text = (
            path.read_text("utf-8"),
            set(),
            set(),
            "",
        )
        self.feed(self.source)
        assert not self.tags & {"script", "img", "link", "iframe"}
        assert not self.attributes & {"src", "href", "onerror"} and "@import" not in self.source
        self.pictures = [words_of(s) for s in re.findall("<svg.*?</svg>", self.source, re.S)]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_names_from_users_files_are_escaped(tmp_path):
    mesh = sm.ProcessMesh([0, 1], [HOSTILE])
    finding = Finding(HOSTILE, False, cause="scaled", message=HOSTILE, fix=HOSTILE, ranks=(0,))
    write_check_page(
        tmp_path / "a", CheckReport(mesh, (finding,), False, "", (HOSTILE,), (HOSTILE,))
    )
    with sm.trace() as log:
        sm.reshard(sm.shard_tensor(np.ones(2), mesh, "S0"), mesh, "R")
    report = Report(HOSTILE, mesh, Mismatch(0, HOSTILE, finding), findings=[finding], trace=log)
    write_verify_page(tmp_path / "b", [replace(report, not_compared=[HOSTILE])], 1)
    for name in "ab":
        assert HOSTILE[:-2] + r"\x1b\udcff" in Page(tmp_path / name).text
    assert any(HOSTILE[:-2] in word for word in words_of(mesh._repr_html_()))


def test_a_huge_report_stays_small_and_keeps_the_first_mismatch(tmp_path):
    errors = dict.fromkeys(range(1024), 0.0)
    findings = [Finding(f"t{n}", n < 3000, "R", 0.0, 1.0, rank_errors=errors) for n in range(5000)]
    report = CheckReport(sm.ProcessMesh.parse("dp=1024"), tuple(findings), True, "float32", (), ())
    write_check_page(tmp_path / "page.html", report)
    page = Page(tmp_path / "page.html")
    assert "t3000" in page.pictures[0] and "2,000 wrong of 5,000" in page.text
    assert len(page.source) < 1_000_000


def test_verify_writes_its_page(tmp_path):
    path = tmp_path / "new" / "page.html"
    assert main(["verify", "moe-topk", "--steps", "2", "--html", str(path)]) == 0
    page = Page(path)
    losses, traffic, errors = page.pictures
    assert "Match" in page.text and [file.name for file in path.parent.iterdir()] == ["page.html"]
    assert {"parallel", "one rank"} <= set(losses) and "all_to_all" in traffic and "loss" in errors


def test_check_writes_its_page_and_its_report_draws_the_same(tmp_path, capsys):
    dump = Path(__file__).parents[2] / "golden" / "dumps" / "sp_norm_grad_unreduced"
    reference, ranks, layout = (str(dump / n) for n in ("reference.pt", "ranks", "layout.toml"))
    options = ["--layout", layout, "--json", "--html", str(tmp_path / "page.html")]
    assert main(["check", reference, ranks, *options]) == 1
    page, first = Page(tmp_path / "page.html"), json.loads(capsys.readouterr().out)["first"]
    assert f"first mismatch{first}causeunreduced" in page.text
    assert page.pictures[0].count("unreduced") == 3
    assert sm.check(reference, ranks, layout=layout)._repr_html_() in page.source
