"""torchrun for tests. Imports are most of a tiny job's time, so ranks are forked from one server.

python forked.py SOCKET serve MODULE ...    imports these, and then waits for jobs
python forked.py SOCKET N SCRIPT [ARGS]     runs a job, with this process's variables and output
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import traceback


def submit(path, count, *command):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        job = {"count": int(count), "command": command, "env": dict(os.environ), "cwd": os.getcwd()}
        socket.send_fds(server, [b"."], [1, 2])
        server.sendall(json.dumps(job).encode() + b"\n")
        sys.exit(int(server.recv(1) or 1))


def serve(path, *modules):
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while True:
            with listener.accept()[0] as client:
                if not os.fork():
                    launch(client)


def launch(client):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, handle in enumerate(socket.recv_fds(client, 1, 2)[1], 1):
        os.dup2(handle, target)
    job = json.loads(client.makefile().readline())
    os.chdir(job["cwd"])
    os.environ.clear()
    os.environ.update(job["env"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for rank in range(job["count"]):
        if not os.fork():
            run_rank(rank, job["count"], port, job["command"])
    failed = any(os.wait()[1] for _ in range(job["count"]))
    client.send(b"1" if failed else b"0")
    os.killpg(0, signal.SIGKILL)


def run_rank(rank, count, port, command):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1")
    sys.argv, status = command, 0
    sys.path.insert(0, os.path.dirname(command[0]))
    try:
        hook = importlib.import_module("simmesh.capture.inject.sitecustomize")
        hook.watch(json.loads(os.environ["SIMMESH_RECORD"]) | {"loopback": True})
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as leaving:
        status = int(bool(leaving.code))
    except BaseException as error:
        traceback.print_exc()
        sys.last_value, status = error, 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    if sys.argv[2] == "serve":
        serve(sys.argv[1], *sys.argv[3:])
    else:
        submit(*sys.argv[1:])
