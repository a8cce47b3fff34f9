"""What `_repr_html_` returns. Nothing here communicates, so one process alone may draw."""

from __future__ import annotations

from typing import TYPE_CHECKING

from simmesh.show import svg
from simmesh.show.layout_figures import layout_figure, mesh_figure
from simmesh.show.page import check_html, verify_html
from simmesh.show.run_figures import routing_figure, trace_figure

if TYPE_CHECKING:
    from simmesh.comm.tracing import Trace
    from simmesh.dumps.report import CheckReport
    from simmesh.layout import ProcessMesh
    from simmesh.moe.record import Routing
    from simmesh.tensor import Tensor
    from simmesh.training.report import Report

__all__ = [
    "check_report_html",
    "mesh_html",
    "report_html",
    "routing_html",
    "tensor_html",
    "trace_html",
]


def mesh_html(mesh: ProcessMesh) -> str:
    return svg.document(mesh_figure(mesh) if mesh.ndim else svg.text(str(mesh)), repr(mesh))


def tensor_html(tensor: Tensor) -> str:
    return svg.document(layout_figure(tensor.value.layout, tensor.dtype), repr(tensor))


def trace_html(trace: Trace) -> str:
    return svg.document(trace_figure(trace), "the collectives of a trace")


def routing_html(routing: Routing) -> str:
    return svg.document(routing_figure(routing), "tokens routed to experts")


def report_html(report: Report) -> str:
    return verify_html([report])


def check_report_html(report: CheckReport) -> str:
    return check_html(report)
