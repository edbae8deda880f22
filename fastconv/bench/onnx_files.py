"""A convolution or a network of the benchmarks, as an ONNX file."""

from pathlib import Path

import onnx

import fastconv
from fastconv import nn
from fastconv.bench import networks, quantized
from fastconv.bench.cases import ACTIVATIONS, Case


def _convolution(case: Case) -> nn.Sequential:
    _, weight, bias = case.arrays()
    window = case.per_axis("kernel"), case.per_axis("stride"), case.padding, case.per_axis("dilation"), case.groups
    layer = getattr(nn, case.function.capitalize())(case.shape[1], case.out_channels, *window)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return nn.Sequential(layer, *([getattr(nn, ACTIVATIONS[case.activation])()] if case.activation else []))


def save(case: Case, folder: Path) -> str:
    """Write the case's model into a folder, with every length fixed, and return its path."""
    model = networks.build(case.options["network"]) if case.family == "network" else _convolution(case)
    path = str(folder / "model.onnx")
    fastconv.onnx.export(model, path, case.shape, dynamic_batch=False)
    file = onnx.load(path)
    if file.graph.node[-1].op_type == "Identity":  # it could cost a peer a copy of the output
        file.graph.output[0].name = file.graph.node.pop().input[0]
        onnx.save(file, path)
    if case.is_quantized:
        quantized.quantize(path, case.arrays()[0])
    return path
