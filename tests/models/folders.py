"""Running `simmesh verify` on a folder that has transformers' own results beside the model."""

import numpy as np

import simmesh as sm
from simmesh.cli.main import main
from simmesh.formats import read_tensors


def load(path):
    return {name: tensor.load() for name, tensor in read_tensors(path).tensors.items()}


def verify_folder(folder, flags, dump):
    inputs = folder / "expected.safetensors"
    return main(
        ["verify", str(folder), *flags.split(), "--inputs", str(inputs), "--dump", str(dump)]
    )


def worst_error(expected, found):
    """The largest relative L2 error, and its tensor's name."""
    errors = []
    for name, array in expected.items():
        assert found[name].shape == array.shape, name
        size, error = np.linalg.norm(array), np.linalg.norm(found[name] - array)
        if size < 1e-6:  # zero but for rounding, as is the gradient of a renormalised top-1 gate
            assert error < 1e-6, name
        else:
            errors.append((error / size, name))
    return max(errors)


def require_agreement(folder, dump):
    """The one-rank run, and the ranks' own pieces, are each within 1e-4 of transformers."""
    recorded = folder / "expected.safetensors"
    expected, reference = load(recorded), load(dump / "reference.safetensors")
    del expected["input_ids"]
    assert {n for n in reference if n.startswith("grad.")} == set(expected) - {"logits", "loss"}
    error, name = worst_error(expected, reference)
    assert error <= 1e-4, name
    noise = [name for name, array in expected.items() if np.linalg.norm(array) < 1e-6]
    report = sm.check(
        recorded,
        dump / "ranks",
        layout=dump / "layout.toml",
        tolerance=1e-4,
        ignore=["input_ids", *noise],
    )
    assert report.ok, report.first
    assert {finding.name for finding in report.tensors} == set(expected) - set(noise)
    return max(error, *(finding.error for finding in report.tensors))
