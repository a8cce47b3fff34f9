"""`help(name)` gives the details of every public name, and its examples run."""

import doctest
import enum
import inspect
import re

import numpy as np
import pytest

import kernels_cupy
import simmesh as sm
from tests.docs.running import scratch

pytestmark = pytest.mark.one_process

SUBPACKAGES = [getattr(sm, name) for name in (*sm.__all__, "testing")]
PACKAGES = [sm, kernels_cupy, *filter(inspect.ismodule, SUBPACKAGES)]
PUBLIC = {
    f"{package.__name__}.{name}".removeprefix("simmesh."): getattr(package, name)
    for package in PACKAGES
    for name in package.__all__
    if callable(getattr(package, name))
}
# The names that a new user meets first. Each must have an example.
MAIN = """
    ProcessMesh Shard Partial shard_tensor reshard dtensor_from_local local_map trace spawn PyLayer
    parallelize shard_optimizer shard_dataloader accumulate_gradients
    nn.Layer optim.AdamW moe.MoELayer moe.TopKGate verify check assert_matches Recorder
"""


def arguments(thing):
    if inspect.isclass(thing) and issubclass(thing, BaseException | sm.Tensor | enum.Enum):
        return []  # users do not call these constructors
    return [name for name in inspect.signature(thing).parameters if not name.startswith("_")]


def unexplained(thing):
    """The arguments that the docstring's prose does not name, in code quotes or as `name: ...`."""
    prose = inspect.cleandoc(thing.__doc__).partition(">>>")[0]
    named = " ".join(re.findall(r"`[^`]+`|^ *[\w, ]+:", prose, re.MULTILINE))
    return [name for name in arguments(thing) if not re.search(rf"\b{name}\b", named)]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_explained(name):
    thing = PUBLIC[name]
    # A dataclass without a docstring is given its signature as one.
    assert thing.__doc__ and not thing.__doc__.startswith(f"{thing.__name__}(")
    assert unexplained(thing) == []


def test_an_argument_that_is_only_used_as_a_word_is_not_explained():
    def scale(x, factor, axis):
        """`x` times a factor.

        axis: the one to scale.
        """

    assert unexplained(scale) == ["factor"]


@pytest.mark.parametrize(
    "name", sorted({*MAIN.split(), *(n for n, f in PUBLIC.items() if ">>>" in (f.__doc__ or ""))})
)
def test_the_example_runs(name, tmp_path):
    """An example may take `sm` and `np` for granted."""
    text, names = PUBLIC[name].__doc__ or "", {"sm": sm, "np": np}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    with scratch(tmp_path):
        failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed
