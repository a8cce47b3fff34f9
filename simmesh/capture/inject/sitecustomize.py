"""Python runs this at the start of each process of a recorded job.

It loads simmesh only once the process has imported a framework.
"""

import contextlib
import fcntl
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))


class ImportWatcher:
    """Calls functions when a module has been imported."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[], None]] = {}
        self._finding: set[str] = set()

    def after_import(self, name: str, function: Callable[[], None]) -> None:
        if name in sys.modules:
            function()
        else:
            self._waiting[name] = function

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_tell(module: Any) -> None:
                execute(module)
                if module.__name__ == name and name in self._waiting:
                    self._waiting.pop(name)()

            spec.loader.exec_module = execute_and_tell
        return spec


def sign_in(control: str) -> None:
    """Hold a lock named by our process group, so that the command can end what is left of it."""
    with contextlib.suppress(OSError):  # another machine of a cluster has no such folder
        handle = os.open(os.path.join(control, f"group{os.getpgrp()}"), os.O_CREAT | os.O_RDWR)
        fcntl.flock(handle, fcntl.LOCK_SH)


def load_simmesh() -> None:
    """The command's own copy, which the job's environment need not have."""
    if "simmesh" not in sys.modules:
        path = os.path.join(os.path.dirname(os.path.dirname(HERE)), "__init__.py")
        spec: Any = importlib.util.spec_from_file_location("simmesh", path)
        sys.modules["simmesh"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["simmesh"])


def watch(settings: dict[str, Any]) -> None:
    watcher = ImportWatcher()

    def loaded(framework: str, hooks: str | None) -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(os.path.join(settings["control"], framework), os.O_CREAT))
        if hooks:
            load_simmesh()
            known = importlib.import_module("simmesh.capture.journal").Settings(**settings)
            importlib.import_module(hooks).install(known, watcher.after_import)

    sign_in(settings["control"])
    sys.meta_path.insert(0, watcher)
    watcher.after_import("torch", lambda: loaded("torch", "simmesh.capture.pytorch.hooks"))
    watcher.after_import("paddle", lambda: loaded("paddle", "simmesh.capture.paddle.hooks"))
    watcher.after_import("jax", lambda: loaded("jax", None))


def run_the_users_own() -> None:
    """Ours hides any other `sitecustomize`."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if "SIMMESH_RECORD" in os.environ:
        watch(json.loads(os.environ["SIMMESH_RECORD"]))
    run_the_users_own()
