"""The tolerances against real 16-bit rounding, in deep models, with a float32 run as reference."""

import pytest
import torch
from torch.nn import functional

from simmesh.capture.recorder import Recorder
from simmesh.dumps.check import check
from tests.stacks.torch_worker import build, step

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16]),
    pytest.mark.parametrize("activation", [functional.gelu, functional.relu]),
    pytest.mark.parametrize("layers", [2, 8, 24]),
]


def run(folder, dtype, layers, activation, spoil=None):
    for path, precision in (("reference", torch.float32), ("ranks/rank0", dtype)):
        model, ids = build(precision, layers, activation, seed=layers)
        if spoil and precision == dtype:
            spoil(model)
        recorder = Recorder(model)
        recorder.save(folder / f"{path}.safetensors", loss=step(model, ids))
    return check(folder / "reference.safetensors", folder / "ranks", "dp=1")


def test_rounding_alone_passes(tmp_path, dtype, layers, activation):
    report = run(tmp_path, dtype, layers, activation)
    assert report.ok, report


def test_one_token_that_is_off_by_a_third_fails(tmp_path, dtype, layers, activation):
    def nudge(layer, inputs, output):
        nudged = output.clone()
        nudged[2, 5] += output[0, 0] * output[2, 5].norm() / output[0, 0].norm() / 3
        return nudged

    def spoil(model):
        model[layers].register_forward_hook(nudge)

    first = run(tmp_path, dtype, layers, activation, spoil).first
    assert (first.name, first.cause) == (f"{layers}.out", "unexplained")
    assert "row [2, 5]" in first.message
