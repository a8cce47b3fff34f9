"""Run a worker script on several ranks, and `simmesh check` on what they dump."""

import json
import os
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from contextlib import ExitStack, contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from simmesh.cli import check as check_command

ROOT = Path(__file__).parents[2]
QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}
LOOPBACK = [sys.executable, str(ROOT / "tests/stacks/loopback.py")]


@contextmanager
def fork_server(*modules):
    """Yields a launcher, to be followed by `N SCRIPT [ARGS]`, whose ranks have these imported."""
    with TemporaryDirectory() as folder:
        launcher = [sys.executable, str(ROOT / "tests/stacks/forked.py"), f"{folder}/socket"]
        command = [*LOOPBACK, *launcher, "serve", "torch._dynamo", "torch.distributed.fsdp"]
        output = {"stdout": subprocess.PIPE, "text": True}
        variables = os.environ | QUIET | OFFLINE
        with subprocess.Popen([*command, *modules], env=variables, **output) as server:
            try:
                assert "ready\n" in server.stdout
                yield launcher
            finally:
                server.kill()


def torch_ranks(script, ranks, *args, timeout=150):
    """The ranks meet through a file, named by the variable STORE."""
    with TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": str(ranks), "STORE": f"file://{folder}/store"}
        _run([script, *args], [shared | {"RANK": str(rank)} for rank in range(ranks)], timeout)


def paddle_ranks(script, ranks, *args, timeout=150):
    """Paddle's store listens on every address, so its ranks get a network with only loopback."""
    inner = [sys.executable, "-m", "tests.stacks.launch", str(ranks), str(timeout), script, *args]
    probe = ["unshare", "-rn", "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        raise RuntimeError(
            "Paddle's ranks need a private network, and `unshare -rn` fails here. "
            "Allow unprivileged user namespaces, or run this in a container that does."
        )
    subprocess.run([*LOOPBACK, *map(str, inner)], check=True, cwd=ROOT)


def one_process(script, *args, timeout=150, **variables):
    _run([script, *args], [variables], timeout)


def _run(command, environments, timeout):
    """Start a process for each environment. If one fails or time runs out, end the others."""
    with ExitStack() as stack:
        processes = []
        for variables in environments:
            argv = [sys.executable, *map(str, command)]
            process = subprocess.Popen(argv, env=os.environ | QUIET | variables, cwd=ROOT)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        deadline = time.monotonic() + timeout
        while (codes := [process.poll() for process in processes]) != [0] * len(processes):
            if any(codes) or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} failed or timed out: exit codes {codes}")
            time.sleep(0.05)


def check(folder, *options):
    """The command's JSON report on a dump folder, with its exit status."""
    parser = ArgumentParser()
    check_command.add_arguments(parser)
    paths = [str(next(folder.glob("reference.*"))), str(folder / "ranks")]
    with redirect_stdout(StringIO()) as output:
        status = check_command.run(parser.parse_args([*paths, "--json", *options]))
    report = json.loads(output.getvalue())
    return report | {"status": status, "tensors": {t["name"]: t for t in report["tensors"]}}


def _paddle_in_private_network(ranks, timeout, *command):
    endpoints = [f"127.0.0.1:{6171 + rank}" for rank in range(int(ranks))]
    shared = {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_MASTER": "127.0.0.1:6170",
        "PADDLE_TRAINERS_NUM": ranks,
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "GLOG_minloglevel": "2",
    }
    environments = [
        shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
        for rank, endpoint in enumerate(endpoints)
    ]
    _run(command, environments, float(timeout))


if __name__ == "__main__":
    _paddle_in_private_network(*sys.argv[1:])
