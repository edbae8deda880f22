"""The backend of `torch.compile`: the graph's third front end, beside `nn` and ONNX."""

import contextvars
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fastconv._conv.spec import PRECISIONS
from fastconv._core.geometry import one_of
from fastconv.torch._compiler import arithmetic, layers, shapes  # noqa: F401 (they fill the table of operators)
from fastconv.torch._compiler.calls import leftover
from fastconv.torch._compiler.partition import Partition
from fastconv.torch._compiler.parts import Part
from fastconv.torch._compiler.report import Report

_reports: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("reports", default=None)


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[object], options: dict[str, Any] | None = None, mode: str = ""
) -> Callable[..., Any]:
    """What ``torch.compile(model, backend="fastconv")`` calls for each graph that it captures."""
    if mode:
        raise ValueError(f"the fastconv backend has no modes, got mode={mode!r}")
    options = dict(options or {})
    precision = one_of(options.pop("precision", "full"), "precision", PRECISIONS)
    if options:
        raise ValueError(f"the fastconv backend has no options {sorted(options)}; it takes only 'precision'")
    partition = Partition(module.graph, precision)
    forward = fx.GraphModule(module, _outer_graph(partition)).forward
    parts, left = [entry for entry in partition.program if isinstance(entry, Part)], partition.left

    def run(*inputs: object) -> Any:
        results = forward(*inputs)
        if (reports := _reports.get()) is not None:
            ours = [part for part in parts if not part.refusal]
            refused = [leftover(call, part.refusal) for part in parts if part.refusal for call in part.operators]
            count, compared = sum(len(part.operators) for part in ours), sum(part.compared_bytes for part in ours)
            reports.append(Report(count, len(ours), 1, (*left, *refused), compared))
        return results

    return run


def _outer_graph(partition: Partition) -> fx.Graph:
    """What PyTorch runs, with one call for each part."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for entry in partition.program:
        if isinstance(entry, Part):
            arguments = tuple(tuple(copies[call] for call in calls) for calls in (entry.weights, entry.data))
            results = graph.call_function(entry.run, arguments)
            for index, call in enumerate(entry.outputs):
                copies[call] = graph.call_function(operator.getitem, (results, index))
        else:
            copies[entry] = graph.node_copy(entry, copies.__getitem__)
    for call in reversed(copies):
        if call in partition.views and not copies[call].users:
            graph.erase_node(copies[call])
    return graph


def explain(compiled: Callable[..., object], /, *arguments: object, **keywords: object) -> Report:
    """Call a model that is compiled with ``backend="fastconv"``, and report what ran where.

    It is an ordinary call, with all its effects, so make it in the mode of interest: under `torch.no_grad` for
    inference.

    Parameters
    ----------
    compiled : callable
        What `torch.compile` returned, or any function that calls it.
    *arguments, **keywords
        For `compiled`.

    Returns
    -------
    Report
    """
    reports: list[Report] = []
    token = _reports.set(reports)
    try:
        compiled(*arguments, **keywords)
    finally:
        _reports.reset(token)
    if not reports:
        raise ValueError('the call ran no graph that was compiled with backend="fastconv"')
    return Report(*(sum(column[1:], column[0]) for column in zip(*reports, strict=True)))
