"""The method: one process for each library, values checked first, then alternating rounds and the best median."""

import contextlib
import dataclasses
import math
import os
import sys
import tempfile

import numpy as np
from tqdm import tqdm

from fastconv._conv import planner
from fastconv._core import runtime
from fastconv.bench import libraries
from fastconv.bench.cases import Case
from fastconv.bench.worker import PeerProcess, WorkerError

OURS, ONE_THREAD, FULL_PRECISION = "fastconv", "1 thread", "full"
ALGORITHMS = tuple(name for name in planner.ALGORITHMS if name != "auto")
# As a share of the largest output. Wide enough for the peers' own rounding, which is coarser than ours.
TOLERANCES = {"float32": 2e-4, "float64": 1e-10}
# With precision="fast": against float32, and against a peer in bfloat16.
FAST_TOLERANCE, BFLOAT16_TOLERANCE = 3e-3, 5e-2
# Roundings add up through a quantised network, so it is also checked layer by layer.
QUANTIZED_TOLERANCE = 0.1
# PyTorch adds a million terms of a gradient in float32, one after another.
GRADIENT_ALLOWANCE = 10
# Integer results, in steps. OpenCV rounds ties its own way, and filters 8-bit pictures with 8-bit weights. The limit on
# the mean catches what stays within those steps, such as truncation.
MOST_STEPS_8_BIT, MOST_STEPS, MOST_MEAN_STEPS = 2, 1, 0.2
PYTORCH_SETTINGS = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
PYTORCH_INSTRUCTION_SETS = {
    "avx512": ("AVX512_CORE", "avx512", "AVX512"),
    "avx2": ("AVX2", "avx2", "AVX2"),
    "baseline": ("SSE41", "default", "SSE4_2"),
}


@dataclasses.dataclass(frozen=True)
class Method:
    """Who runs, and for how long: `rounds` turns of `seconds` each. With `peers` None, each case has its usual ones."""

    threads: int
    rounds: int
    seconds: float
    peers: list[str] | None = None
    algorithms: bool = False
    least_fft_taps: int = 1
    scaling: bool = False
    memory: bool = False
    instruction_set: str | None = None
    precision: str = "full"  # for ONNX files; a case has its own

    def contestants(self, case: Case) -> list[str]:
        """fastconv, then its rivals."""
        forced = []
        if self.algorithms and case.family == "conv" and case.through != "torch":
            taps = math.prod(case.per_axis("kernel"))
            forced = [name for name in ALGORITHMS if name != "fft" or taps >= self.least_fft_taps]
        peers = libraries.usual_peers(case) if self.peers is None else self.peers
        return [OURS, *peers, *[ONE_THREAD] * self.scaling, *[FULL_PRECISION] * case.fast, *forced]

    def environment(self, threads: int, keeps_pages: bool = True) -> dict[str, str]:
        """The environment variables of a worker."""
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            **{f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "OPENBLAS", "MKL")},
        }
        if keeps_pages:
            # Without the freed pages, page faults are timed in place of kernels.
            variables.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 36))
        for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            variables.pop(name, None)
        if self.instruction_set:
            variables["FASTCONV_ISA"] = self.instruction_set
            variables.update(zip(PYTORCH_SETTINGS, PYTORCH_INSTRUCTION_SETS[self.instruction_set], strict=True))
        return variables


@dataclasses.dataclass
class Hardware:
    """What the figures were measured on. `peaks` is FLOPs a second by precision, and `bandwidth` bytes a second."""

    config: dict[str, object]
    peaks: dict[str, float]
    bandwidth: float
    versions: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Result:
    """One case's figures. `faults` are fastconv's errors and values that differ; `notes` are the peers' errors."""

    case: str
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    ways: dict[str, str] = dataclasses.field(default_factory=dict)
    training_bytes: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)  #: peak, and of imports
    flops: float = 0
    bytes: float = 0
    limit: str = ""
    share_of_limit: float = 0
    faults: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    missing_rivals: list[str] = dataclasses.field(default_factory=list)  #: packages to install

    @property
    def is_checked(self) -> bool:
        """Whether another library computed the case, and all that did agree with fastconv."""
        return self.ratio_to(*libraries.PEERS) is not None

    @property
    def rival(self) -> str | None:
        """The one that `ratio` is against."""
        ratio = self.ratio
        return next((name for name in self.seconds if ratio and name != OURS and self.ratio_to(name) == ratio), None)

    def ratio_to(self, *rivals: str) -> float | None:
        """The time of the fastest of these rivals over ours, if there is one and nothing went wrong."""
        times = [self.seconds[rival] for rival in rivals if rival in self.seconds]
        return min(times) / self.seconds[OURS] if times and not self.faults else None

    @property
    def ratio(self) -> float | None:
        """The ratio to the fastest peer or, if none ran, to our own variants."""
        return (
            self.ratio_to(*libraries.PEERS) or self.ratio_to(ONE_THREAD, FULL_PRECISION) or self.ratio_to(*ALGORITHMS)
        )


def difference(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    """The largest difference between two lists of outputs, as a share of the output's largest value."""
    if [output.size for output in expected] != [output.size for output in actual]:
        return np.inf
    shares = []
    for ours, theirs in zip(expected, actual, strict=True):
        ours = ours.astype(np.result_type(ours, np.float32), copy=False)
        shares.append(np.abs(ours - theirs.reshape(ours.shape)).max(initial=0) / (np.abs(ours).max(initial=0) or 1))
    return float(np.max(shares))


def mismatch(case: Case, expected: list[np.ndarray], actual: list[np.ndarray], is_peer: bool = True) -> str:
    """By how much two lists of outputs differ, or nothing if rounding explains it."""
    ours, theirs = expected[0], actual[0]
    if case.omits_nan and ours.shape == theirs.shape:
        is_empty = np.isnan(ours) & ~np.isfinite(theirs)  # windows with nothing left
        expected, actual = [ours := ours[~is_empty]], [theirs := theirs[~is_empty]]
    if case.family == "window" and ours.shape == theirs.shape:
        return f"the values of {count} elements" if (count := np.count_nonzero(ours != theirs)) else ""
    if ours.dtype.kind in "iu" and ours.shape == theirs.shape:
        steps = np.abs(np.subtract(ours, theirs, dtype=np.float64))
        is_close = steps.max() <= (MOST_STEPS_8_BIT if ours.itemsize == 1 else MOST_STEPS)
        # In flat areas, each of the passes of SciPy's Gaussian can truncate a whole number to the one below.
        is_flat = "ndimage.gaussian_filter" in case.function and case.options.get("data") in ("mask", "photo")
        if is_flat and (ours >= theirs).all() and steps.max() <= case.rank:
            return ""
        if is_close and steps.mean() <= MOST_MEAN_STEPS:
            return ""
        return f"up to {steps.max():g} steps, and {steps.mean():.2g} on average"
    tolerance = TOLERANCES[case.precision] * (GRADIENT_ALLOWANCE if case.backward and case.family == "conv" else 1)
    if case.fast:
        tolerance = BFLOAT16_TOLERANCE if is_peer else FAST_TOLERANCE
    if case.is_quantized:
        tolerance = QUANTIZED_TOLERANCE
    share = difference(expected, actual)
    return "" if share <= tolerance else f"{share:.1e} of the largest output"


def _prepare(case: Case, workers: dict[str, PeerProcess], result: Result) -> list[str]:
    """Set the case up in every worker, check the values, and return who can be timed."""
    ready, ours = [], []
    for name, worker in workers.items():
        try:
            fast = case.fast and name != FULL_PRECISION
            ways = worker.ask("prepare", dataclasses.replace(case, algorithm=name * (name in ALGORITHMS), fast=fast))
        except WorkerError as error:
            if name not in ALGORITHMS or error.args[0] != "ValueError":  # A forced algorithm may refuse a shape.
                (result.notes if name in libraries.PEERS else result.faults).append(f"{name}: {error}")
            if name == OURS:
                return []
            continue
        if name == OURS:
            ours = ways[0]
            result.flops, result.bytes = case.work(ours)
            result.faults += worker.ask("quantized_faults", case, TOLERANCES["float32"]) if case.is_quantized else []
        for outputs in ways:
            if outputs is not ours and (amount := mismatch(case, ours, outputs, name in libraries.PEERS)):
                result.faults.append(f"{name} differs from fastconv by {amount}")
        ready += [name] * bool(ways)
    return ready


def measure_case(case: Case, method: Method, machine: Hardware, workers: dict[str, PeerProcess]) -> Result:
    """Time one case in workers whose first is fastconv's."""
    result = Result(case.name, missing_rivals=libraries.missing_rivals(case))
    if missing := libraries.missing_packages(case):
        result.notes.append(f"not run; it needs: pip install {' '.join(missing)}")
        return result
    ready = _prepare(case, workers, result)
    if result.faults:
        return result
    seconds = method.seconds * (5 if case.family == "network" else 1)
    for turn in range(method.rounds):
        for name in ready:
            # A call that takes far longer than a turn is its own average, and is not worth waiting for again.
            is_slow = turn * result.seconds.get(name, 0) > 4 * method.rounds * seconds
            has_lost = turn and name in ALGORITHMS and result.seconds[name] > 3 * result.seconds[OURS]
            if not (is_slow or has_lost):
                try:
                    result.seconds[name], result.ways[name] = workers[name].ask("time", seconds)
                except WorkerError as error:
                    result.faults.append(f"{name}: {error}")
                    return result
    for name in ready:
        if name in libraries.LIBRARIES and name not in machine.versions:
            machine.versions[name] = workers[name].ask("version")
    for name in (OURS, "torch") if method.memory and case.function == "train" and not case.through else ():
        if name in ready:
            environment = method.environment(method.threads, keeps_pages=False)
            with contextlib.closing(PeerProcess(name, method.threads, "", environment)) as fresh:
                result.training_bytes[name] = fresh.ask("training_bytes", case)
    floors = (result.flops / machine.peaks[case.precision], "FMA"), (result.bytes / machine.bandwidth, "memory")
    floor, limit = max(floors)
    result.share_of_limit, result.limit = floor / result.seconds[OURS], limit if floor else ""
    return result


def measure(cases: list[Case], method: Method) -> tuple[Hardware, list[Result]]:
    """Measure the machine's limits, then every case."""
    workers: dict[tuple[str, bool], PeerProcess] = {}
    with contextlib.ExitStack() as stack:

        def worker(name: str, with_torch: bool = False) -> PeerProcess:
            # Our PyTorch interface has a process apart, so that the other cases run without PyTorch loaded.
            library = name if name in libraries.PEERS else OURS
            key = name, with_torch and library == OURS
            if key not in workers:
                threads = 1 if name == ONE_THREAD else method.threads
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fastconv-bench-"))
                workers[key] = PeerProcess(library, threads, folder, method.environment(threads))
                stack.callback(workers[key].close)
            return workers[key]

        config = runtime.config() | {"threads": method.threads}
        config["instruction set"] = method.instruction_set or config["instruction set"]
        peaks = {dtype: worker(OURS).ask("peak", dtype) for dtype in sorted({case.precision for case in cases})}
        machine = Hardware(config, peaks, worker(OURS).ask("bandwidth"))
        results = []
        for case in tqdm(cases, unit="case", leave=False, disable=None):
            entrants = {name: worker(name, case.is_in_torch) for name in method.contestants(case)}
            results.append(measure_case(case, method, machine, entrants))
    return machine, results
