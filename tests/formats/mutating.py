"""Ways to spoil a valid file. Each takes a `random.Random`, and most keep much of the structure."""

import io
import json
import pickletools
import re
import zipfile

from tests.formats.samples import safetensors_file, zipped

NUMBERS = [0, 1, -1, 2, 3, 255, 2**16, 2**31 - 1, 2**31, 10**9, 2**63 - 1, 2**64, 10**30]
VALUES = [*NUMBERS, None, True, 0.5, float("nan"), "", "w", "S0/99999999", "\ud800", [], [[]], {}]
WORDS = [*"[]{}()\"'=,./@*#\n\0\\ -", "9" * 5000, "[" * 2000, "a." * 2000, "é", "٣", "nan", "inf"]


def of_bytes(rng, data):
    at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 64])
    number = (rng.choice(NUMBERS) % 2**64).to_bytes(8, "little")[:length]
    middle = rng.choice([rng.randbytes(length), number, b"", data[at : at + length] * 2, None])
    return data[:at] if middle is None else data[:at] + middle + data[at + length :]


def of_text(rng, text):
    tokens = re.findall(r"\d+|\w+|\W", text) or [""]
    new = rng.choice([rng.choice(WORDS), rng.choice(tokens), str(rng.choice(NUMBERS)), ""])
    at = rng.randrange(len(tokens))
    return "".join([*tokens[:at], new, *tokens[at + rng.randrange(2) :]])


def of_toml(rng, data):
    """Mostly a value or a number is replaced, since most other changes only break the syntax."""
    if rng.random() < 0.3:
        return rng.choice([of_bytes(rng, data), of_text(rng, data.decode()).encode()])
    pattern = rng.choice([rb"(?<= = ).*", rb"\d+"])
    places = list(re.finditer(pattern, data))
    at, other = rng.choice(places), rng.choice(places)
    new = rng.choice([other[0], json.dumps(rng.choice(VALUES)).encode()])
    return data[: at.start()] + new + data[at.end() :]


def of_json(rng, value):
    """One value replaced or dropped, at any depth and inside JSON that is held as text."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(of_json(rng, json.loads(value)))
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(VALUES)
    key, value = (
        rng.choice([*value] if isinstance(value, dict) else range(len(value))),
        value.copy(),
    )
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = of_json(rng, value[key])
    return value


def of_pickle(rng, data):
    """One operation becomes another of the same pickle, or another number, or is repeated."""
    starts = [position for _, _, position in pickletools.genops(data)]
    operations = [data[a:b] for a, b in zip(starts, [*starts[1:], len(data)], strict=True)]
    values = [n for n, op in enumerate(operations) if op[:1] in b"KMJ\x88\x89NX\x8ch"]
    at = rng.choice(values if values and rng.random() < 0.7 else range(len(operations)))
    number, other = b"L%dL\n" % rng.choice(NUMBERS), operations[rng.choice(values or [0])]
    operations[at] = rng.choice(
        [number, number, other, other, operations[at] * 2, *b"N ] } )".split()]
    )
    return b"".join(operations)


def of_file(rng, data):
    """A change where the format keeps its structure, since a checksum would catch most others."""
    if rng.random() < 0.25:
        return of_bytes(rng, data)
    if data.startswith(b"PK") and data.count(b"PK\5\6") == 1:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        name = next(iter(files)) if rng.random() < 0.8 else rng.choice([*files])
        files[name] = of_file(rng, files[name])
        return zipped(files, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    if data.startswith(b"\x93NUMPY"):
        header, rest = data[10:].split(b"\n", 1)
        header = of_text(rng, header.decode().rstrip()).encode() + b"\n"
        return data[:8] + len(header).to_bytes(2, "little") + header + rest
    if data[5:9] == b"\0\0\0{":
        end = 8 + int.from_bytes(data[:8], "little")
        return safetensors_file(json.dumps(of_json(rng, json.loads(data[8:end]))), data[end:])
    if data.startswith(b"{") and b"}\n{" in data:  # JSON lines
        lines = data.splitlines()
        at = rng.randrange(len(lines))
        return b"\n".join([*lines[:at], of_file(rng, lines[at]), *lines[at + 1 :], b""])
    if data.startswith(b"{"):
        return json.dumps(of_json(rng, json.loads(data))).encode()
    if re.match(rb"\x80[\2-\5].*\.", data, re.DOTALL):
        return of_pickle(rng, data)
    return of_bytes(rng, data)
