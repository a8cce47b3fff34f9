"""Files and arrays that the tests of the formats share."""

import io
import zipfile
from contextlib import redirect_stderr, redirect_stdout

import ml_dtypes
import numpy as np

from simmesh.cli.main import main
from simmesh.formats import read_tensors
from tests.support import ROOT

FORMATS = ROOT / "golden" / "formats"
BF16 = np.dtype(ml_dtypes.bfloat16)
WHOLE = np.arange(15).reshape(5, 3)


def normal(seed, shape, dtype="float32"):
    return abs(10 * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def loaded(path):
    return {name: tensor.load() for name, tensor in read_tensors(path).tensors.items()}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def zipped(files, compression=zipfile.ZIP_STORED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def safetensors_file(header, data=b""):
    """`header` is JSON text."""
    return len(header.encode()).to_bytes(8, "little") + header.encode() + data


def command(*arguments):
    """The exit status, output and errors of `simmesh`, run in this process."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(list(map(str, arguments)))
    return status, out.getvalue(), err.getvalue()
