"""A small file cannot ask for much. `python -m benchmarks.file_limits` times the refusals."""

import pickle

import numpy as np
import pytest

from simmesh.formats import DumpError, limits, read_tensors
from tests.formats.excessive import FILES, START, deflated, expanded_view, nested
from tests.formats.samples import loaded
from tests.support import ROOT

pytestmark = pytest.mark.one_process


def written(folder, content):
    (folder / "a.pt").write_bytes(content)
    return folder / "a.pt"


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(tmp_path, name):
    complaint, make = FILES[name]
    with pytest.raises(DumpError, match=rf"a\.pt: .*{complaint}"):
        read_tensors(written(tmp_path, make()))


@pytest.fixture
def few_operations(monkeypatch):
    monkeypatch.setattr(limits, "OPERATIONS", limits.OPERATIONS._replace(base=2000))


def test_a_pickle_is_stopped_at_its_last_operation(tmp_path, few_operations):
    assert not loaded(written(tmp_path, deflated(START + b"]" * 1900 + b".")))
    beside_data = pickle.dumps([np.ones(10**5), [[] for _ in range(2000)]])
    compressed_numbers = deflated(pickle.dumps([0] * 10_000))
    for content in (deflated(START + b"]" * 2100 + b"."), beside_data, compressed_numbers):
        with pytest.raises(DumpError, match="pickle operations"):
            read_tensors(written(tmp_path, content))


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_and_lists_of_numbers_cost_no_operations(tmp_path, few_operations, protocol):
    saved = {"ids": [7] * 10_000, "steps": {str(n): np.ones(1, "uint8") for n in range(1000)}}
    assert len(loaded(written(tmp_path, pickle.dumps(saved, protocol)))) == 1001


def test_a_long_key_costs_nothing_where_there_is_no_tensor(tmp_path):
    prompts = {"p" * 10**4: "answer", ("p" * 10**4, 1): "answer", "w": 1.0}
    assert list(loaded(written(tmp_path, pickle.dumps(prompts)))) == ["w"]


def test_sharing_costs_nothing_where_there_is_no_tensor(tmp_path):
    assert loaded(written(tmp_path, nested(60, "text", 2) + b".")) == {}


def test_what_real_files_do_is_within_the_limits(tmp_path):
    mask = read_tensors(written(tmp_path, expanded_view(4096, 4096))).tensors["tensor"]
    assert mask.load().shape == (4096, 4096)
    idle_expert = {"w": np.empty((0, 7168, 18432), "float32"), "losses": [0.5] * 50_000}
    assert len(loaded(written(tmp_path, pickle.dumps(idle_expert)))) == 2
    assert len(loaded(written(tmp_path, nested(90, 1.0) + b"."))) == 1


@pytest.mark.parametrize(
    "text", ["a." * 20_000 + "a = 1", "[" + "'a' . " * 200 + "a]", "a = " + "[" * 5000]
)
def test_toml_that_nests_deeply_is_refused(text):
    with pytest.raises(DumpError, match="levels of nesting"):
        limits.parse_toml(text)


def test_dots_in_tomls_values_and_comments_are_no_nesting():
    names = ["a.b"] * 500
    assert limits.parse_toml(f"# {'.' * 500}\nignore = [\n{repr(names)[1:]}") == {"ignore": names}


def test_the_manual_states_every_limit():
    page = (ROOT / "docs/formats.md").read_text()
    for limit in vars(limits).values():
        if isinstance(limit, limits.Limit):
            assert any(
                limit.what in row.lower() and f"{limit.base:,}" in row for row in page.split("\n")
            )
