"""A convolution or a network of the benchmarks, as an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fastconv.bench import networks
from fastconv.bench.cases import Case

PLAIN_OPERATORS = {"ReLU": "Relu", "Flatten": "Flatten", "AdaptiveAvgPool2d": "GlobalAveragePool"}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operator: str, inputs: list[str], constants: Any = (), **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        output = f"{operator}_{len(self.nodes)}"
        names = [f"{output}_{index}" for index in range(len(constants))]
        self.constants += map(numpy_helper.from_array, map(np.asarray, constants), names)
        self.nodes.append(helper.make_node(operator, inputs + names, [output], **attributes))
        return output

    def add_layers(self, layers: list[networks.Layer], value: str, prefix: str = "") -> str:
        for index, (name, *arguments) in enumerate(layers):
            value = self.add_layer(name, arguments, value, f"{prefix}{index}.")
        return value

    def add_layer(self, name: str, arguments: list[Any], value: str, key: str) -> str:
        if name in PLAIN_OPERATORS:
            return self.add(PLAIN_OPERATORS[name], [value])
        if name == "ReLU6":
            return self.add("Clip", [value], np.array([0, 6], np.float32))
        if name == "MaxPool2d":
            return self.add("MaxPool", [value], **_window(*arguments))
        if name == "Residual":
            body = self.add_layers(arguments[0], value, f"{key}body.")
            return self.add("Add", [body, self.add_layers(arguments[1], value, f"{key}shortcut.")])
        if name not in ("Linear", "Conv2d"):
            raise ValueError(f"a network with {name} is for training only")
        shape = networks.weight_shape(name, arguments)
        weights = networks.parameter(f"{key}weight", shape), networks.parameter(f"{key}bias", shape[:1])
        if name == "Linear":
            return self.add("Gemm", [value], weights, transB=1)
        return self.add("Conv", [value], weights, group=arguments[-1], **_window(*arguments[2:5]))


def _window(kernel: int, stride: int, padding: int) -> dict[str, Any]:
    return {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [padding] * 4}


def save(case: Case, folder: Path) -> str:
    """Write the case's model into a folder, and return its path."""
    graph = _Graph()
    if case.family == "network":
        output, output_rank = graph.add_layers(networks.NETWORKS[case.options["network"]], "input"), 2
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
