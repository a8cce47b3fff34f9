"""The files in golden/ are what the real stacks give today."""

import json

import numpy as np
import pytest

from golden.record_all import HERE, record


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    record(folder)
    return folder


def both(fresh, file):
    return [json.loads((folder / f"{file}.json").read_text()) for folder in (fresh, HERE)]


@pytest.mark.parametrize("file", ["layouts", "reshards", "collectives"])
def test_recorded_cases(fresh, file):
    for new, old in zip(*both(fresh, file), strict=True):
        assert new | {"source": ""} == old | {"source": ""}, old["source"]


def test_paddles_training(fresh):
    new, old = both(fresh, "paddle_train")
    for name, model in old["models"].items():
        for optimizer, run in model["runs"].items():
            again = new["models"][name]["runs"][optimizer]
            for key in ("losses", "grad_norms"):
                np.testing.assert_allclose(again[key], run[key], rtol=1e-6)
            for key, weight in run["final_weights"].items():
                np.testing.assert_allclose(again["final_weights"][key], weight, atol=1e-6)
