"""How soon `simmesh check` starts, and how soon it refuses files that are past a limit.

    python -m benchmarks.file_limits

Times are CPU seconds of a whole process, and the least of a few runs by turns.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

CHECK = ["-m", "simmesh", "check", "reference.safetensors", "ranks", "--mesh"]


def measure(arguments: list[str], folder: Path) -> tuple[float, float, int]:
    """CPU seconds, peak MB and the exit status."""
    quiet = subprocess.DEVNULL
    # With bytecode, as an installed package has.
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=variables, stdout=quiet, stderr=quiet
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, process.returncode


def write_files(folder: Path) -> None:
    import numpy as np

    from simmesh.formats import write_safetensors
    from tests.formats.excessive import FILES, SLOW_FILES
    from tests.formats.samples import BF16

    rng = np.random.default_rng(0)
    whole = {f"layers.{n}.out": rng.normal(size=(16, 64)).astype(BF16) for n in range(10)}
    write_safetensors(folder / "reference.safetensors", whole)
    for rank in range(4):
        pieces = {name: np.split(array, 4, axis=1)[rank] for name, array in whole.items()}
        write_safetensors(folder / f"ranks/rank{rank}.safetensors", pieces)
    for name, (_, make) in (FILES | SLOW_FILES).items():
        (folder / "past" / name / "ranks").mkdir(parents=True)
        (folder / "past" / name / "ranks/rank0.pt").write_bytes(make())
        write_safetensors(folder / "past" / name / "reference.safetensors", whole)


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-m", "benchmarks.file_limits", name], check=True)
        commands = [["-c", "import numpy"], [*CHECK, "tp=4"], [*CHECK, "tp=4", "--json"]]
        turns = [[measure(command, folder) for command in commands] for _ in range(9)]
        assert not any(status for turn in turns for _, _, status in turn)
        numpy, text, json = (min(runs)[0] for runs in zip(*turns, strict=True))
        print(f"import numpy: {numpy:.3f} s")
        print(f"check, 10 bfloat16 tensors on 4 ranks: {text:.3f} s, {text / numpy:.1f} times")
        print(f"the same with --json: {json:.3f} s, {json / numpy:.1f} times")
        for past in sorted((folder / "past").iterdir()):
            seconds, megabytes, status = min(measure([*CHECK, "dp=1"], past) for _ in range(2))
            size = (past / "ranks/rank0.pt").stat().st_size
            took = f"exit {status}, {seconds:.2f} s, {megabytes:.0f} MB"
            print(f"{past.name:20}{size:>12,} bytes: {took}")


if __name__ == "__main__":
    write_files(Path(sys.argv[1])) if sys.argv[1:] else main()
