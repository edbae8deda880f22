"""How each inference engine loads a model file, tuned for one call at a time.

Every loader stands alone, imports and all: `from_process_start` runs its source in a new interpreter.
"""

import importlib
import inspect
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

#: It takes an array for each input, and returns an array or a tuple of them.
Runner = Callable[..., Any]
Loader = Callable[..., Runner]


def load_fastconv(path: str, threads: int, shapes: Sequence[tuple[int, ...]] = (), precision: str = "full") -> Runner:
    import fastconv

    fastconv.set_num_threads(threads)
    return fastconv.onnx.load(path, precision=precision)


def load_onnxruntime(
    path: str, threads: int, shapes: Sequence[tuple[int, ...]] = (), precision: str = "full"
) -> Runner:
    import operator
    import os

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [input.name for input in session.get_inputs()]
    pick = operator.itemgetter(*range(len(session.get_outputs())))
    return lambda *inputs: pick(session.run(None, dict(zip(names, inputs, strict=True))))


def load_openvino(path: str, threads: int, shapes: Sequence[tuple[int, ...]] = (), precision: str = "full") -> Runner:
    """It is faster when it is told the inputs' `shapes`. "fast" is its default: bfloat16, on a CPU that has it."""
    import operator
    import sys

    # Without its telemetry package, OpenVINO reports nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if precision == "full" else {}
    core, model = openvino.Core(), path
    if shapes:
        read = model = core.read_model(path)
        read.reshape({index: openvino.PartialShape(list(shape)) for index, shape in enumerate(shapes)})
    compiled = core.compile_model(model, "CPU", settings)
    request, pick = compiled.create_infer_request(), operator.itemgetter(*range(len(compiled.outputs)))
    return lambda *inputs: pick(request.infer(inputs, share_inputs=True, share_outputs=True))


ONNX_LOADERS = {"fastconv": load_fastconv, "onnxruntime": load_onnxruntime, "openvino": load_openvino}


def import_engine(name: str) -> None:
    """Import an engine as its loader does, so that a load can be timed apart."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    importlib.import_module("fastconv.onnx" if name == "fastconv" else name)


def load_torch(path: str, threads: int) -> Runner:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model = torch.jit.load(path)
    return lambda input: model(torch.from_numpy(input)).numpy()


def from_process_start(load: Loader, path: str, threads: int, input: np.ndarray) -> Callable[[], np.ndarray]:
    """A call that starts Python, loads the model and waits for its first answer."""
    np.save(f"{path}.npy", input)
    script = f"""from __future__ import annotations
import os, sys, numpy
{inspect.getsource(load)}
sys.stdout.buffer.write({load.__name__}({path!r}, {threads})(numpy.load({path!r} + ".npy")).tobytes())
sys.stdout.flush()
os._exit(0)
"""
    command = [sys.executable, "-P", "-W", "ignore", "-c", script]
    return lambda: np.frombuffer(subprocess.check_output(command), np.float32)
