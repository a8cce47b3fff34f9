"""An output goes where its name leads, and a dump replaces only an earlier dump."""

import os
import stat

import pytest

from simmesh.formats import DumpError, write_output, write_safetensors
from simmesh.formats.dump import write_dump
from tests.formats.samples import WHOLE, loaded

pytestmark = pytest.mark.one_process


@pytest.mark.parametrize("exists", [True, False])
def test_a_symlink_is_written_through(tmp_path, exists):
    if exists:
        (tmp_path / "target").write_text("old")
    (tmp_path / "link").symlink_to("target")
    write_output(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "new"


def test_a_fifo_is_written_through(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(tmp_path / "pipe", [b"a", b"b"])
        assert reader.read() == b"ab"
    assert (tmp_path / "pipe").is_fifo()


def test_a_device_is_written_through():
    terminal, device = os.openpty()
    write_output(os.ttyname(device), "page")
    assert os.read(terminal, 10) == b"page"
    os.close(terminal), os.close(device)


def test_the_standard_output_keeps_its_order(capfd):
    os.write(1, b"before ")
    write_output("/dev/stdout", "page")
    os.write(1, b" after")
    assert capfd.readouterr().out == "before page after"


def test_a_file_keeps_its_mode_and_its_other_names(tmp_path):
    (path := tmp_path / "a").touch(0o600)
    write_output(path, "one")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    os.link(path, tmp_path / "b")
    write_output(path, "two")
    assert (tmp_path / "b").read_text() == "two"


def test_a_writer_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    def parts():
        yield b"new"
        raise OSError(28, "No space left on device")

    (path := tmp_path / ("long" * 63)).write_text("old")
    with pytest.raises(OSError, match=f"^cannot write {path}: No space left"):
        write_output(path, parts())
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("folder", "is a folder"),
        ("new/", "is a folder"),
        ("file/a", "is a file"),
        ("loop", "links"),
    ],
)
def test_a_path_that_cannot_be_written_is_named(tmp_path, name, complaint):
    (tmp_path / "folder").mkdir(), (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=f"^cannot write {tmp_path}/{name}: .*{complaint}"):
        write_output(f"{tmp_path}/{name}", "text")


def dump(folder, ranks):
    pieces = {"w": dict.fromkeys(range(ranks), WHOLE * ranks)}
    write_dump(folder, {"w": WHOLE * ranks}, pieces, f"dp={ranks}", {"w": "R"})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_dump_replaces_an_earlier_one_and_leaves_other_files(tmp_path):
    dump(tmp_path, 3)
    write_safetensors(tmp_path / "ranks/rank7.safetensors", {"mine": WHOLE})
    dump(tmp_path, 2)
    assert sorted(path.stem for path in (tmp_path / "ranks").iterdir()) == [
        "rank0",
        "rank1",
        "rank7",
    ]
    assert loaded(tmp_path / "reference.safetensors")["w"].tolist() == (2 * WHOLE).tolist()


@pytest.mark.parametrize(
    "name", ["layout.toml", "reference.safetensors", "ranks/rank1.safetensors"]
)
def test_a_dump_destroys_no_file_that_it_did_not_write(tmp_path, name):
    dump(tmp_path, 2)
    if name == "layout.toml":
        (tmp_path / name).write_text((tmp_path / name).read_text() + "# by hand\n")
    else:
        write_safetensors(tmp_path / name, {"recorded": WHOLE})
    before = contents(tmp_path)
    with pytest.raises(DumpError, match=f"would replace .*{name}"):
        dump(tmp_path, 2)
    assert contents(tmp_path) == before
