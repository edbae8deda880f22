"""How each inference engine loads a model file, tuned for one float32 call at a time.

Every loader stands alone, imports and all: `from_process_start` runs its source in a new interpreter.
"""

import inspect
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Model = Callable[[np.ndarray], Any]
Loader = Callable[[str, int], Model]


def load_fastconv(path: str, threads: int) -> Model:
    import fastconv

    fastconv.set_num_threads(threads)
    return fastconv.onnx.load(path)


def load_onnxruntime(path: str, threads: int) -> Model:
    import os

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda input: session.run(None, {"input": input})[0]


def load_openvino(path: str, threads: int) -> Model:
    import sys

    # Without its telemetry package, OpenVINO reports nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda input: request.infer(input, share_inputs=True, share_outputs=True)[0]


def load_torch(path: str, threads: int) -> Model:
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
