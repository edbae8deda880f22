"""Time ONNX files beside the other engines. Each engine loads each file in a new process."""

import contextlib
import dataclasses
import itertools
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fastconv.bench import engines, model_files, quantized, report
from fastconv.bench.measure import FAST_TOLERANCE, OURS, TOLERANCES, Method, difference
from fastconv.bench.worker import PeerProcess, WorkerError

PEERS = [name for name in engines.ONNX_LOADERS if name != OURS]
#: A further rival for precision="fast", which runs in bfloat16 on a CPU that has it. The peers stay in float32.
DEFAULT_OPENVINO = "openvino-default"
SIZES_PER_TURN = 8
LEGEND = """\
A call is in ms. A start is the load and the first call, in ms. Memory is the whole process's, resident, in MiB.
The ratio is the fastest peer's call over fastconv's. The error is from the nearest peer, over the largest output."""
DEFAULT_LEGEND = "\nThe peers run in float32. OpenVINO's default is no part of the ratio, and its error is in brackets."


@dataclasses.dataclass
class FileResult:
    """One file's figures, by engine. `faults` are our errors and values that differ; `notes` are the peers'."""

    model: str
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    start_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    resident_bytes: dict[str, float] = dataclasses.field(default_factory=dict)
    differences: dict[str, float] = dataclasses.field(default_factory=dict)
    faults: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    default_openvino_error: float | None = None  # from our outputs

    def ratio(self, figure: str = "seconds", peers: Sequence[str] = PEERS) -> float | None:
        """The best of these peers' figures over ours, if nothing went wrong."""
        figures = getattr(self, figure)
        theirs = [figures[peer] for peer in peers if peer in figures]
        return min(theirs) / figures[OURS] if theirs and figures[OURS] and not self.faults else None


def measure(
    paths: Sequence[Path], shapes: Sequence[model_files.Lengths], method: Method
) -> tuple[dict[str, str], list[FileResult]]:
    """The engines' versions, and every file's figures."""
    versions: dict[str, str] = {}
    results = []
    environment = method.environment(method.threads, keeps_pages=False)
    names = [OURS, *(method.peers or ())]
    names += [DEFAULT_OPENVINO] * (method.precision == "fast" and "openvino" in names)
    for path in tqdm(paths, unit="model", leave=False, disable=None):
        results.append(result := FileResult(path.name))
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fastconv-bench-"))
            workers = {name: PeerProcess(name.partition("-")[0], method.threads, folder, environment) for name in names}
            for worker in workers.values():
                stack.callback(worker.close)
            try:
                _measure_file(path, model_files.inputs_of(path, shapes), method, workers, result)
            except (ValueError, OSError) as error:
                result.faults.append(str(error))
                continue
            versions.update((name, workers[name].ask("version")) for name in result.seconds)
    return versions, results


def _measure_file(
    path: Path, inputs: model_files.Inputs, method: Method, workers: dict[str, PeerProcess], result: FileResult
) -> None:
    ready, sizes = dict(workers), inputs.shapes()

    def ask_all(request: str, *arguments: object) -> dict[str, float]:
        """Each engine's seconds. The outputs of their last calls are compared."""
        answers = {}
        for name, worker in list(ready.items()):
            try:
                precision = method.precision if name in (OURS, DEFAULT_OPENVINO) else "full"
                answers[name] = worker.ask(request, *arguments, *[precision] * (request == "load_model"))
            except WorkerError as error:
                if name == OURS:
                    raise
                result.notes.append(f"{name}: {error}")
                del ready[name]
        for name in list(ready)[1:]:
            share = difference(answers[OURS][1], answers[name][1])
            result.differences[name] = float(np.maximum(share, result.differences.get(name, 0)))
        return {name: seconds for name, (seconds, _) in answers.items()}

    path.read_bytes()  # so that the first engine does not wait for the disk
    starts = ask_all("load_model", str(path), inputs.arrays, next(sizes), inputs.vary)
    turns = [
        ask_all("time_sizes", list(itertools.islice(sizes, SIZES_PER_TURN)))
        if inputs.vary
        else ask_all("time_model", 5 * method.seconds)
        for _ in range(method.rounds)
    ]
    for name, worker in ready.items():
        result.seconds[name] = (statistics.mean if inputs.vary else min)([turn[name] for turn in turns])
        result.start_seconds[name], result.resident_bytes[name] = starts[name], worker.ask("resident_bytes")
    result.default_openvino_error = result.differences.pop(DEFAULT_OPENVINO, None)
    if quantized.is_quantized(path):
        result.faults += quantized.faults(path, inputs, TOLERANCES["float32"]) if "onnxruntime" in ready else []
        check = "is checked layer by layer" if "onnxruntime" in ready else "cannot be checked without onnxruntime"
        result.notes.append(f"it is quantised, so roundings add up to its error, and it {check}")
        return
    # Where the peers disagree, it is enough to agree with one.
    is_half = any(array.dtype == np.float16 for array in inputs.arrays)
    tolerance = TOLERANCES["float32"] + is_half / 512
    if method.precision == "fast":
        # A model that magnifies any rounding must still be five times as accurate as in bfloat16.
        tolerance = max(tolerance + FAST_TOLERANCE - TOLERANCES["float32"], (result.default_openvino_error or 0) / 5)
    wrong = {name: share for name, share in result.differences.items() if not share <= tolerance}
    messages = result.faults if len(wrong) == len(result.differences) else result.notes
    messages += [f"{name} differs from fastconv by {share:.1e} of the largest output" for name, share in wrong.items()]


def summary(results: Sequence[FileResult]) -> dict[str, dict[str, Any]]:
    """The geometric mean and the worst file of each comparison that ran. Above 1, fastconv is the better."""
    comparisons = [("a call against the fastest peer", "seconds", PEERS)] + [
        (f"{title} against {peer}", figure, [peer])
        for title, figure in (("a call", "seconds"), ("a start", "start_seconds"), ("memory", "resident_bytes"))
        for peer in PEERS
    ]
    comparisons.append(("a call against OpenVINO's default", "seconds", [DEFAULT_OPENVINO]))
    figures = {}
    for title, figure, peers in comparisons:
        if ratios := sorted((ratio, result.model) for result in results if (ratio := result.ratio(figure, peers))):
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            figures[title] = {"geometric_mean": mean, "worst": ratios[0][0], "worst_model": ratios[0][1]}
    return figures


def text(versions: dict[str, str], method: Method, results: Sequence[FileResult]) -> str:
    """The report for a terminal."""
    names = [name for name in (*engines.ONNX_LOADERS, DEFAULT_OPENVINO) if name in versions]
    rows = [[*names, "ratio", "error", "start", "memory", "model"]]
    for result in results:
        ratio = "FAILED" if result.faults else f"{result.ratio():.2f}x" if result.ratio() else "-"
        error = f"{min(result.differences.values()):.0e}" if result.differences else "-"
        error += f" ({result.default_openvino_error:.0e})" if result.default_openvino_error is not None else ""
        starts = "/".join(report.milliseconds(result.start_seconds.get(name)) for name in names)
        memory = "/".join(f"{size / 2**20:.0f}" if (size := result.resident_bytes.get(name)) else "-" for name in names)
        calls = [report.milliseconds(result.seconds.get(name)) for name in names]
        rows.append([*calls, ratio, error, starts, memory, result.model])
    heading = ", ".join([*(f"{name} {versions[name]}" for name in names), f"threads: {method.threads}"])
    lines = [heading, LEGEND + DEFAULT_LEGEND * (DEFAULT_OPENVINO in names), "", *report.aligned(rows), ""]
    lines += [f"{result.model}: {message}" for result in results for message in result.faults + result.notes]
    lines += [
        f"{title}: geometric mean {found['geometric_mean']:.2f}x; worst {found['worst']:.2f}x ({found['worst_model']})"
        for title, found in summary(results).items()
    ]
    return "\n".join(lines)


def as_json(versions: dict[str, str], method: Method, results: Sequence[FileResult]) -> str:
    """Every figure, with times in seconds."""
    models = [dataclasses.asdict(result) | {"ratio": result.ratio()} for result in results]
    whole = {"versions": versions, "method": dataclasses.asdict(method), "summary": summary(results), "models": models}
    return json.dumps(whole, indent=2) + "\n"
