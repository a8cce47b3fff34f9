"""Record layouts.json, reshards.json, collectives.json and paddle_train.json from the real stacks.

    .venv-stacks/bin/python -m golden.record_all [FOLDER]

The cases are those in the files here. The results go to FOLDER, or else replace those files.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.stacks import launch

HERE = Path(__file__).parent


def cases(file, stack):
    """(index, case) for the cases of a file that come from this stack."""
    listed = json.loads((HERE / f"{file}.json").read_text())
    return [(index, case) for index, case in enumerate(listed) if case["source"].startswith(stack)]


def report(folder, file, index, source, rank=None, **fields):
    """Called by a stack's process: leave one result for `record` to gather."""
    name = f"{file}-{index}-{rank}.json"
    (Path(folder) / name).write_text(json.dumps([file, index, source, rank, fields]))


def local(array):
    return {"shape": list(array.shape), "values": [int(value) for value in array.flat]}


def record(into):
    with TemporaryDirectory() as folder:
        launch.torch_ranks("golden/record_torch.py", 8, folder)
        launch.one_process(
            "golden/record_jax.py", folder, JAX_NUM_CPU_DEVICES="8", JAX_PLATFORMS="cpu"
        )
        for ranks in (2, 4, 8):
            launch.paddle_ranks("golden/record_paddle.py", ranks, folder)
        launch.one_process("golden/record_paddle_train.py", Path(into) / "paddle_train.json")
        results = [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]
    files = {}
    for file in ("layouts", "reshards", "collectives"):  # the questions, without the old answers
        files[file] = [
            {key: value for key, value in case.items() if key not in ("locals", "collectives")}
            for _, case in cases(file, "")
        ]
    for file, index, source, rank, fields in results:
        case = files[file][index]
        case["source"] = source
        if rank is None:
            case |= fields
        else:
            case.setdefault("locals", {})[str(rank)] = fields
    for file, listed in files.items():
        lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in listed)
        (Path(into) / f"{file}.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else HERE)
