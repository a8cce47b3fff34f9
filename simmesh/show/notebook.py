"""What a notebook shows of each Drawable. Nothing here communicates, so one process may draw."""

from functools import singledispatch

from simmesh.comm.tracing import Trace
from simmesh.dist.timeline import Timeline
from simmesh.dumps.report import CheckReport
from simmesh.layout import ProcessMesh
from simmesh.moe.record import Routing
from simmesh.show import svg
from simmesh.show.layout_figures import layout_figure, mesh_figure
from simmesh.show.page import check_html, verify_html
from simmesh.show.run_figures import routing_figure, trace_figure
from simmesh.show.timeline_figure import timeline_figure
from simmesh.tensor import Tensor
from simmesh.training.report import Report


@singledispatch
def to_html(thing: object) -> str:
    raise NotImplementedError(f"a {type(thing).__name__} has no picture")


@to_html.register
def _mesh(mesh: ProcessMesh) -> str:
    return svg.document(mesh_figure(mesh) if mesh.ndim else svg.text(str(mesh)), repr(mesh))


@to_html.register
def _tensor(tensor: Tensor) -> str:
    return svg.document(layout_figure(tensor.value.layout, tensor.dtype), repr(tensor))


@to_html.register
def _trace(trace: Trace) -> str:
    return svg.document(trace_figure(trace), "the collectives of a trace")


@to_html.register
def _timeline(timeline: Timeline) -> str:
    return svg.document(timeline_figure(timeline), "the ranks of a program against time")


@to_html.register
def _routing(routing: Routing) -> str:
    return svg.document(routing_figure(routing), "tokens routed to experts")


@to_html.register
def _verify_report(report: Report) -> str:
    return verify_html([report])


@to_html.register
def _check_report(report: CheckReport) -> str:
    return check_html(report)
