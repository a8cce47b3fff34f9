"""The GPU benchmark runs, on tiny cases, and prints whole tables."""

import importlib
import re

import pytest

pytestmark = pytest.mark.one_process

CASES = {
    "gate": [(9, "Mixtral"), (9, "DeepSeek-V3")],
    "topk": [(9, 8, 2)],
    "grouping": [(9, 8, 2)],
    "moving": [(9, 2, 8)],
    "rest": [(2, 8)],
}


def test_every_table_has_times_by_call_and_by_replay(cupy, monkeypatch, capsys):
    benchmark = importlib.import_module("benchmarks.routing_gpu")
    monkeypatch.setattr("benchmarks.routing_timing.BURST_SECONDS", 0)
    monkeypatch.setattr("benchmarks.routing_timing.TURNS", 1)
    for name, table in benchmark.TABLES.items():
        monkeypatch.setitem(benchmark.TABLES, name, (*table[:-1], CASES[name]))
    benchmark.main([])
    tables = re.findall(r"(?:^\|.*\n)+", capsys.readouterr().out, re.MULTILINE)
    assert [table.count("\n") - 2 for table in tables] == [4, 2, 2, 4, 10]
    for table in tables:
        header, _, *rows = ([c.strip() for c in line.split("|")] for line in table.splitlines())
        for row in rows:
            cells = dict(zip(header, row, strict=True))
            own = [cells[name] for name in ("Ours", "One call", "Call", "Replay") if name in cells]
            assert own and all(re.fullmatch(r"[\d,]+( \([\d.]+x\))?", cell) for cell in own)
