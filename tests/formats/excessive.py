"""Small files that ask for too much: {name: (what the refusal says, a function that makes it)}."""

import io
import json
import pickle
import struct
import zipfile

import numpy as np

from tests.formats.samples import safetensors_file, zipped

START = b"\x80\x04"


def deflated(pickled):
    return zipped({"archive/data.pkl": pickled}, zipfile.ZIP_DEFLATED)


def nested(depth, leaf, copies=1):
    """The operations that build lists within lists, each of which holds the next `copies` times."""
    return pickle.dumps(leaf, 4)[:-1] + (b"\x85" if copies == 1 else b"2\x86") * depth


def with_key(operations):
    """A dict with the key that these build. Hashing it would crash Python, or never end."""
    return START + b"}" + operations[2:] + b"K\x01s."


def expanded_view(*shape):
    """What `torch.save` makes of `torch.ones(1).expand(shape)`."""
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x01tQ"
    lengths, strides = (pickle.dumps(n, 0)[:-4] for n in (shape, (0,) * len(shape)))
    call = (
        b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\0" + lengths + strides + b"\x89}tR"
    )
    return zipped({"a/data.pkl": START + call + b".", "a/data/0": struct.pack("<f", 1)})


def header_of(shape):
    return json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}})


def compressed_zeros():
    np.savez_compressed(file := io.BytesIO(), w=np.broadcast_to(np.uint8(0), 2**26))
    return file.getvalue()


FILES = {
    "deep lists": ("levels of nesting", lambda: nested(5000, 1.0) + b"."),
    "deep json": ("levels of nesting", lambda: safetensors_file('{"w":' + "[" * 5000)),
    "doubling lists": ("entries", lambda: nested(40, [1.0], 2) + b"."),
    "deep key": ("levels of nesting", lambda: with_key(nested(20_000, 1))),
    "doubling key": ("entries", lambda: with_key(nested(60, 1, 2))),
    "wide list": ("entries", lambda: deflated(pickle.dumps([None] * 50_000))),
    "long name": ("characters in a name", lambda: pickle.dumps({"n" * 10**5: [1, None]})),
    "expanded view": ("elements", lambda: expanded_view(10**6, 10**6)),
    "empty rows": ("elements", lambda: safetensors_file(header_of([10**8, 0]))),
    "many axes": ("at most 32", lambda: safetensors_file(header_of([0] * 1000))),
    "far memo": ("memo skips", lambda: deflated(START + b"]r" + struct.pack("<I", 2**26) + b".")),
}
# These take a second or so.
SLOW_FILES = {
    "compressed zeros": ("elements", compressed_zeros),
    "compressed pickle": ("compressed pickle", lambda: deflated(START + b"N0" * 2**25 + b"N.")),
    "endless lists": ("pickle operations", lambda: deflated(START + b"]" * 10**7 + b".")),
    "endless dicts": ("pickle operations", lambda: START + b"}" * 10**7 + b"."),
    "endless marks": ("pickle operations", lambda: deflated(START + b"(" * 10**7 + b".")),
    "endless memo": ("pickle operations", lambda: deflated(START + b"N" + b"\x94" * 10**7 + b".")),
    "endless keys": ("pickle operations", lambda: deflated(START + b"}" + b"NNs" * 10**7 + b".")),
    "many numbers": ("pickle operations", lambda: pickle.dumps(dict.fromkeys(range(10**6), 1.0))),
    "many values": ("values in its", lambda: safetensors_file('{"w":[' + "[]," * 10**7 + "[]]}")),
}
