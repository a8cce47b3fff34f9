"""A pytest plugin for `mpirun -n 4 pytest`. Turn it on with `-p simmesh.testing.plugin`, or with
`pytest_plugins = ["simmesh.testing.plugin"]` in the top conftest.py.

Every process runs every test, and process 0 reports. A failure on any process fails the test
with that process's traceback, and the run goes on. Without a launcher the plugin does nothing.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Generator
from typing import Any, NamedTuple

import pytest

from simmesh.comm import launcher
from simmesh.comm.failures import TEST_PHASE, TEST_SESSION, settle, summary
from simmesh.comm.processes import ProcessError, alone, world
from simmesh.testing.randomness import get_states, set_states

_SOLO = "one_process"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_SOLO}: under an MPI launcher, run on process 0 alone")
    try:
        here = world()
    except launcher.LauncherError as error:
        raise pytest.UsageError(str(error)) from None
    if here.size > 1:
        launcher.forget_launcher()
        config.pluginmanager.register(_AcrossProcesses(), "simmesh-processes")
    if here.index:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115  (the terminal reporter keeps it)
        config.option.xmlpath = None


class _Outcome(NamedTuple):
    outcome: str
    longrepr: Any
    is_echo: bool  # the process only noticed that another had failed


class _AcrossProcesses:
    def pytest_report_header(self) -> str:
        return f"simmesh: {world().size} MPI processes"

    def pytest_sessionstart(self) -> None:
        set_states(_settle("is starting its tests", get_states())[0])
        if "hypothesis" in sys.modules:
            from simmesh.testing.lead import stop_the_clock

            stop_the_clock()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """All run the tests that process 0 has selected, in its order."""
        by_id = {item.nodeid: item for item in items}
        by_case: dict[str, list[pytest.Item]] = {}
        for item in items:
            by_case.setdefault(_case_of(item), []).append(item)
        yield
        shared = [(i.nodeid, _case_of(i)) for i in items if not i.get_closest_marker(_SOLO)]
        wanted = _settle("has collected its tests", shared)[0]
        # Parameters from a set come in another order here, so `case0` may be another case.
        own = [
            by_case[case].pop(0) if by_case.get(case) else by_id.get(id_) for id_, case in wanted
        ]
        lacking = [id_ for (id_, _), item in zip(wanted, own, strict=True) if item is None]
        for process, theirs in enumerate(_settle("has matched its tests", lacking)):
            if theirs:
                raise pytest.UsageError(f"process {process} did not collect {theirs[0]}")
        if world().index:
            items[:] = filter(None, own)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if item.get_closest_marker(_SOLO):
            with alone():
                return (yield)
        # A test that failed on one process, or ran on one, has left the random streams apart.
        set_states(_settle(f"is starting {item.nodeid}", get_states())[0])
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        if world().size == 1 or not hasattr(pyfuncitem.obj, "hypothesis"):
            return (yield)
        from simmesh.testing.lead import sharing_examples

        with sharing_examples(pyfuncitem.obj.hypothesis, set(pyfuncitem.funcargs)):
            return (yield)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        text = str(report.longrepr) if report.failed else report.longrepr
        mine = _Outcome(
            report.outcome,
            text if report.failed or isinstance(text, tuple) else None,
            isinstance(error, ProcessError),
        )
        doing = f"has finished the {call.when} of {item.name}" if error is None else summary(error)
        outcomes = list(enumerate(_settle(doing, mine)))
        failed = [(p, o) for p, o in outcomes if o.outcome == "failed"]
        skipped = [o for _, o in outcomes if o.outcome == "skipped"]
        if failed and not (skipped and all(o.is_echo for _, o in failed)):
            process, cause = min(failed, key=lambda entry: entry[1].is_echo)
            if process != world().index:
                report.outcome = "failed"
                report.longrepr = f"Failed on process {process}:\n\n{cause.longrepr}"
        elif skipped and not report.skipped:
            report.outcome = "skipped"
            report.longrepr = skipped[0].longrepr or (str(item.path), 0, "on another process")
        return report

    def pytest_sessionfinish(self) -> None:
        settle(TEST_SESSION, "has finished its tests", None)


def _case_of(item: pytest.Item) -> str:
    """A test's name and the values of its parameters, without the addresses in their reprs."""
    parameters = repr(item.callspec.params) if hasattr(item, "callspec") else ""
    return item.nodeid.partition("[")[0] + re.sub(r" at 0x\w+", "", parameters)


def _settle(doing: str, outcome: Any) -> list[Any]:
    try:
        return settle(TEST_PHASE, doing, outcome)
    except ProcessError as error:  # another has stopped, as it does under -x
        pytest.exit(str(error), returncode=0 if world().index else pytest.ExitCode.INTERRUPTED)
