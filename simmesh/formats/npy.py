"""NumPy's .npy and .npz."""

import io
import warnings
from collections.abc import Mapping

import numpy as np

from simmesh.formats.dtypes import BFLOAT16_BITS, unknown_dtype
from simmesh.formats.limits import Budget
from simmesh.formats.pickled import read_pickle
from simmesh.formats.spans import Member, Span, dense
from simmesh.formats.stored import UNNAMED, Entries, Skipped, checked_shape

_LONGEST_HEADER = 10_012  # NumPy's own limit
_FLOAT8 = Skipped("float8 or other bytes, whose kind NumPy does not save: use safetensors")


def read_npz(files: Mapping[str, Member], budget: Budget) -> Entries:
    budget.spend_entries(len(files))
    entries: Entries = {}
    for name, member in files.items():
        if name.endswith(".npy") and not name.startswith("__MACOSX/"):
            entries |= read_npy(member, budget, name.removesuffix(".npy"))
        else:
            entries[name] = Skipped("a file in the archive that is not an array")
    return entries


def read_npy(data: Span | Member, budget: Budget, name: str = "") -> Entries:
    """One array called `name`, or the entries of the object that it holds."""
    head = data.part(0, min(data.length, _LONGEST_HEADER)).read()
    file, npy = io.BytesIO(head), np.lib.format
    read = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    if b"'descr': '<f1'" in head[:40]:  # float8_e5m2, which NumPy writes and cannot read
        return {name or UNNAMED: _FLOAT8}
    if b"'descr': [" in head[:40]:  # its header may be longer than NumPy reads
        return {name or UNNAMED: Skipped("an array of records: save each field by itself")}
    with warnings.catch_warnings(action="ignore"):  # about files of Python 2
        shape, fortran, dtype = read(file)
    if dtype.kind == "O":
        whole = data.unpack() if isinstance(data, Member) else data
        return read_pickle(whole.part(file.tell()), budget, name)
    if dtype.kind in "SU":  # a note beside the tensors
        return {}
    if dtype.str == "|V2":
        dtype = BFLOAT16_BITS  # NumPy saves it as two nameless bytes
    elif dtype.kind not in "biufc":
        return {name or UNNAMED: _FLOAT8 if dtype.str == "|V1" else unknown_dtype(dtype)}
    return {name or UNNAMED: dense(data, checked_shape(shape), dtype, fortran, file.tell())}
