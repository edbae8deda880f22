"""Make a quantised ONNX file, and check one layer by layer.

Engines round a few values differently, and one step's difference grows through a network. So their outputs may lie
far apart although both are right.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastconv.bench import engines, model_files

_QUANTIZED_KINDS = ("Quantize", "Dequantize", "DynamicQuantize", "QLinear", "QGemm", "ConvInteger", "MatMulInteger")
#: The places of the weights and of their zero point among a node's inputs.
_WEIGHT_PLACES = {
    **dict.fromkeys(["QGemm", "QLinearConv", "QLinearMatMul"], (3, 5)),
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], (1, 3)),
}


def quantize(path: str, input: np.ndarray) -> None:
    """Replace a file by its int8 form, with the settings that ONNX Runtime recommends for x86."""
    engines.import_engine("onnxruntime")
    from onnxruntime.quantization import QuantType, quantize_static

    batches = [None, {"input": input}]
    logging.disable(logging.WARNING)  # its advice to simplify the graph first
    try:
        # Weights of 7 bits keep the peers' products from saturating on a CPU without VNNI.
        settings = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
        quantize_static(path, path, SimpleNamespace(get_next=batches.pop), **settings)
    finally:
        logging.disable(logging.NOTSET)


def is_quantized(path: Path) -> bool:
    from fastconv.onnx.loading import parsed

    return any(node.op_type.startswith(_QUANTIZED_KINDS) for node in parsed(str(path)).graph.node)


def compared_layers(model: Any, inputs: Sequence[np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Our value and ONNX Runtime's, of each output and each quantised tensor.

    Each of ONNX Runtime's layers starts from our quantised tensors before it.
    """
    from onnx import ModelProto, helper

    import fastconv.onnx

    network = fastconv.onnx.load(model)
    written = [name for node in model.graph.node for name in node.output]
    values = network.activations(*inputs, names=set(written).intersection(network.names))
    steps = {name: array for name, array in values.items() if array.dtype.kind in "iu" and array.itemsize <= 2}
    outputs = network(*inputs)
    results = {**steps, **dict(zip(network.outputs, outputs if isinstance(outputs, tuple) else [outputs], strict=True))}
    cut = ModelProto.FromString(model.SerializeToString())
    renamed = {name: f"{name}: again" for name in steps}
    for node in cut.graph.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    del cut.graph.output[:], cut.graph.value_info[:]
    cut.graph.output.extend(helper.make_empty_tensor_value_info(renamed.get(name, name)) for name in results)
    for name, array in steps.items():
        cut.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None))
    feeds = {input.name: array for input, array in zip(network.inputs, inputs, strict=True)}
    _make_weights_unsigned(cut.graph, {name for name, array in (feeds | steps).items() if array.dtype == np.uint8})
    expected = _run_as_written(cut, feeds | steps)
    return {name: (ours, theirs) for (name, ours), theirs in zip(results.items(), expected, strict=True)}


def _make_weights_unsigned(graph: Any, unsigned: set[str]) -> None:
    """On a CPU without VNNI, ONNX Runtime's products of unsigned inputs with signed weights saturate."""
    from onnx import numpy_helper

    signed = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == tensor.INT8}
    shifted: dict[str, np.ndarray] = {}
    for node in graph.node:
        places = _WEIGHT_PLACES.get(node.op_type, ())
        names = [node.input[place] for place in places if place < len(node.input)]
        if len(names) == 2 and node.input[0] in unsigned and all(name in signed for name in names):
            for place, name in zip(places, names, strict=True):
                node.input[place] = f"{name}: unsigned"
                shifted[node.input[place]] = numpy_helper.to_array(signed[name]).view(np.uint8) ^ np.uint8(128)
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in shifted.items())


def _run_as_written(model: Any, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    engines.import_engine("onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return list(session.run(None, feeds))


def faults(path: Path, inputs: model_files.Inputs, tolerance: float) -> list[str]:
    """The first tensor that is off by more than a step or, if it has floats, by that share of its largest value."""
    import onnx

    arrays = list(map(model_files.fitted, inputs.arrays, next(inputs.shapes())))
    for name, (ours, theirs) in compared_layers(onnx.load(path), arrays).items():
        if ours.shape != theirs.shape:
            return [f"{name} has shape {ours.shape}, and in onnxruntime {theirs.shape}"]
        error = np.abs(ours.astype(np.float64) - theirs).max(initial=0)
        if not error <= (ours.itemsize <= 2 if ours.dtype.kind in "iu" else tolerance * np.abs(theirs).max(initial=0)):
            return [f"from the same integers, onnxruntime's {name} differs from fastconv's by {error:.2g}"]
    return []
