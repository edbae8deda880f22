"""The process that runs one library, and the handle through which the benchmark talks to it."""

import contextlib
import importlib
import os
import pickle
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastconv._conv import conv_kernels
from fastconv._core import system
from fastconv._core.geometry import Shape
from fastconv.bench import engines, libraries, model_files, quantized
from fastconv.bench.cases import Case, Ways

# Well past any cache.
COPIED_BYTES = 256 << 20
#: Seconds, and the outputs of a call.
Timed = tuple[float, list[np.ndarray]]


def median_seconds(call: Callable[[], object], seconds: float) -> float:
    """The median time of the calls that fit in `seconds`; of three calls, if that takes under four times as long."""
    times: list[float] = []
    first = now = time.perf_counter()
    while now - first < (seconds if len(times) >= 3 else 4 * seconds):
        start = time.perf_counter()
        call()
        now = time.perf_counter()
        times.append(now - start)
    return statistics.median_low(times)


def as_arrays(result: object) -> list[np.ndarray]:
    """Any library's result as arrays: a tuple holds several outputs, and a list the samples of one."""
    outputs: Any = result if isinstance(result, tuple) else [result]
    return [
        np.asarray(output.float() if "bfloat16" in str(getattr(output, "dtype", "")) else output) for output in outputs
    ]


class Server:
    """What a worker can be asked."""

    def __init__(self, library: str, threads: int, folder: str) -> None:
        self.library, self.threads, self.folder = library, threads, Path(folder)
        self.ways: Ways = {}
        self.best: dict[str, float] = {}
        self.model: engines.Runner
        self.arrays: list[np.ndarray] = []

    def prepare(self, case: Case) -> list[list[np.ndarray]]:
        """Set a case up, and return the outputs of each way to compute it."""
        self.ways, self.best = {}, {}
        self.ways = libraries.LIBRARIES[self.library].ways(case, self.threads, self.folder)
        return [as_arrays(call()) for call in self.ways.values()]

    def quantized_faults(self, case: Case, tolerance: float) -> list[str]:
        """Check the file of the case that was prepared, layer by layer."""
        lengths = tuple(range(size, size + 1) for size in case.shape)
        return quantized.faults(self.folder / "model.onnx", model_files.Inputs(case.arrays(), [lengths]), tolerance)

    def time(self, seconds: float) -> tuple[float, str]:
        """Take one turn, and return the best median so far with the name of its way."""
        for name, call in self.ways.items():
            self.best[name] = min(self.best.get(name, np.inf), median_seconds(call, seconds))
        fastest = min((median, name) for name, median in self.best.items())
        self.ways = {name: call for name, call in self.ways.items() if self.best[name] <= 2 * fastest[0]}
        return fastest

    def load_model(self, path: str, arrays: list[np.ndarray], shapes: list[Shape], vary: bool, precision: str) -> Timed:
        """Load a file and call it once, on `arrays` fitted to `shapes`."""
        engines.import_engine(self.library)
        inputs = list(map(model_files.fitted, arrays, shapes))
        self.arrays, start = arrays if vary else inputs, time.perf_counter()
        self.model = engines.ONNX_LOADERS[self.library](path, self.threads, () if vary else shapes, precision)
        outputs = self.model(*inputs)
        return time.perf_counter() - start, as_arrays(outputs)

    def time_model(self, seconds: float) -> Timed:
        """The median call on the loaded model's inputs."""
        outputs = as_arrays(self.model(*self.arrays))
        return median_seconds(lambda: self.model(*self.arrays), seconds), outputs

    def time_sizes(self, sizes: list[list[Shape]]) -> Timed:
        """The mean of one call with each of these shapes of the inputs."""
        total = 0.0
        for shapes in sizes:
            inputs = list(map(model_files.fitted, self.arrays, shapes))
            start = time.perf_counter()
            outputs = self.model(*inputs)
            total += time.perf_counter() - start
        return total / len(sizes), as_arrays(outputs)

    def resident_bytes(self) -> int:
        return system.resident_bytes()

    def training_bytes(self, case: Case) -> tuple[int, int]:
        """In a process that is new: the peak of resident memory over a few steps, and what the imports took of it."""
        adapter: Any = importlib.import_module("fastconv.bench.pytorch") if self.library == "torch" else libraries
        if self.library == "torch":
            importlib.import_module("torch._dynamo")  # which its optimisers would import
        before = self.resident_bytes()
        step = adapter.training_step(case, self.threads)
        for _ in range(2):
            step()
        status = Path("/proc/self/status").read_text() if before else "VmHWM: 0"
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024, before

    def version(self) -> str:
        return libraries.version(self.library)

    def peak(self, dtype: str) -> float:
        """FLOPs a second, of multiply-adds that never leave the registers."""
        loop = conv_kernels(np.dtype(dtype)).multiply_add_peak
        repeats = 500_000
        seconds = min(median_seconds(lambda: loop(repeats, self.threads), 0.02) for _ in range(5))
        return loop(repeats, self.threads) / seconds

    def bandwidth(self) -> float:
        """Bytes read and written a second, in a copy from memory to memory."""
        source, target = np.ones((2, COPIED_BYTES // 4), np.float32)
        copy = conv_kernels(source.dtype).stream_copy
        seconds = min(median_seconds(lambda: copy(source, target, self.threads), 0.03) for _ in range(3))
        return 2 * COPIED_BYTES / seconds


def serve(library: str, threads: int, folder: str) -> None:
    """Answer requests on the standard input until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A stopped worker could not notice that the benchmark was killed.
    system.end_with_parent()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = Server(library, threads, folder)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(server, request)(*arguments)
        except Exception as error:
            answer = WorkerError(type(error).__name__, str(error).strip().partition("\n")[0])
        pickle.dump(answer, answers, protocol=5)
        answers.flush()
        del answer


class WorkerError(OSError):
    """A library raised an error or crashed. The arguments are the kind of error and its message."""

    def __str__(self) -> str:
        return ": ".join(self.args)


class PeerProcess:
    """A process that runs only while it is being asked something, so that its idle threads cannot spin."""

    def __init__(self, library: str, threads: int, folder: str, environment: dict[str, str]) -> None:
        # PyTorch comes first, to get its own OpenMP runtime and not the one that fastconv loads.
        script = "import torch; " * (library == "torch")
        script += f"from fastconv.bench.worker import serve; serve({library!r}, {threads}, {folder!r})"
        self.command = [sys.executable, "-P", "-c", script]
        self.environment = environment
        self.process: Any = None

    def ask(self, request: str, *arguments: object) -> Any:
        """Call a method of the worker's `Server`. The first request, and the first after a crash, start the process."""
        if self.process is None:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, env=self.environment)
        system.set_paused(self.process, False)
        try:
            pickle.dump((request, arguments), self.process.stdin)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self.process.wait()
            self.close()
            raise WorkerError("crash", f"the process ended with status {status}") from None
        system.set_paused(self.process, True)
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def close(self) -> None:
        if self.process is not None:
            with contextlib.suppress(BrokenPipeError), self.process:
                self.process.kill()
            self.process = None
