"""A convolution or a network of the benchmarks, as an ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fastconv import nn
from fastconv.bench import networks
from fastconv.bench.cases import Case

PLAIN_OPERATORS = {nn.ReLU: "Relu", nn.Flatten: "Flatten", nn.AdaptiveAvgPool2d: "GlobalAveragePool"}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, inputs: list[str], constants: Sequence[np.ndarray] = (), **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        output = f"{operator}_{len(self.nodes)}"
        names = [f"{output}_{index}" for index in range(len(constants))]
        self.constants += map(numpy_helper.from_array, constants, names)
        self.nodes.append(helper.make_node(operator, inputs + names, [output], **attributes))
        return output

    def add_layer(self, layer: nn.Layer, value: str) -> str:
        """Append a layer's nodes, and return the name of its output."""
        if isinstance(layer, nn.Sequential | nn.Residual):
            output = value
            for child in layer:
                output = self.add_layer(child, output)
            if isinstance(layer, nn.Sequential):
                return output
            return self.add("Add", [output, value if layer.shortcut is None else self.add_layer(layer.shortcut, value)])
        if type(layer) in PLAIN_OPERATORS:
            return self.add(PLAIN_OPERATORS[type(layer)], [value])
        if isinstance(layer, nn.ReLU6):
            return self.add("Clip", [value], [np.array(limit, np.float32) for limit in (0, 6)])
        if isinstance(layer, nn.MaxPool2d):
            return self.add("MaxPool", [value], **_window(layer))
        weights = [parameter.data for parameter in layer.parameters()]
        if isinstance(layer, nn.Linear):
            return self.add("Gemm", [value], weights, transB=1)
        if isinstance(layer, nn.Conv2d):
            return self.add("Conv", [value], weights, group=layer.groups, **_window(layer))
        raise ValueError(f"a network with {type(layer).__name__} is for training only")


def _window(layer: nn.Conv2d | nn.MaxPool2d) -> dict[str, Any]:
    return {"kernel_shape": layer.kernel_size, "strides": layer.stride, "pads": layer.padding * 2}


def save(case: Case, folder: Path) -> str:
    """Write the case's model into a folder, and return its path."""
    graph = _Graph()
    if case.family == "network":
        output, output_rank = graph.add_layer(networks.build(case.options["network"]), "input"), 2
    else:
        window: dict[str, Any] = {f"{name}s": case.per_axis(name) for name in ("stride", "dilation")}
        window.update(kernel_shape=case.per_axis("kernel"), pads=case.padding * 2, group=case.groups)
        output, output_rank = graph.add("Conv", ["input"], case.arrays()[1:], **window), len(case.shape)
    inputs = [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, case.shape)]
    outputs = [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, [None] * output_rank)]
    body = helper.make_graph(graph.nodes, case.function, inputs, outputs, graph.constants)
    path = str(folder / "model.onnx")
    onnx.save(helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
