import re
import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.parallel.keys import LayerIndex

pytestmark = pytest.mark.one_process


def blocks(count):
    model = sm.nn.Layer()
    model.layers = sm.nn.LayerList(sm.nn.Layer() for _ in range(count))
    for block in model.layers:
        block.up, block.up_2 = sm.nn.Linear(2, 2), sm.nn.Linear(2, 2)
    return model


TWELVE = LayerIndex(blocks(12))
NAMES = [name for name, _ in TWELVE.layers if name]
EDITS = [*".|?*+1", r"\.", r"\d", r"\x31", ".*", "x?", "x*", "x{0}", "{1,2}", "(x|)", "(?:1|(2))"]
EDITS += ["[]|1(]", "[^x]", "(?!x)", "(?i:U)", "(?#x)", r"\(?", "|layers.3"]


@settings(max_examples=200)
@given(st.sampled_from(NAMES), st.data())
def test_a_key_finds_what_trying_it_on_every_name_finds(key, data):
    for edit in data.draw(st.lists(st.sampled_from(EDITS), max_size=3)):
        at = data.draw(st.integers(0, len(key)))
        key = key[:at] + edit + key[at + data.draw(st.integers(0, 1)) :]
    try:
        expected = [name for name in NAMES if re.fullmatch(key, name)]
    except re.error:
        expected = []
    assume(key)
    if expected:
        assert [name for name, _, _ in TWELVE.matching(key)] == expected
    else:
        with pytest.raises(ValueError, match="the key"):
            TWELVE.matching(key)


@pytest.mark.parametrize("key", ["layers.{}.up", r".*\.{}\.(up|up_2).weight"])
def test_ten_times_the_layers_and_keys_take_ten_times_the_calls(key):
    def calls(count):
        model, events = blocks(count), []
        plan = {key.format(n): sm.ColWiseParallel() for n in range(count)}
        re.purge()
        sys.setprofile(lambda *_: events.append(None))
        try:
            sm.parallelize_model(
                model,
                "pp=2,mp=2",
                {"mp_config": {"parallelize_plan": plan}, "pp_config": {"split_spec": "layers"}},
            )
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(150) < 11 * calls(15)
