"""Time fastconv beside the other libraries that are installed."""

import argparse
import dataclasses
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

import fastconv
from fastconv._core import runtime

if TYPE_CHECKING:
    from fastconv.bench.cases import Case

EXAMPLES = """\
suites:
  overview   the default: twelve jobs from every part of fastconv
  dense      3x3 and 5x5 convolution layers
  other      first, strided, 1x1, depthwise, grouped and tiny layers
  wide       1-D, 3-D, transposed and float64 layers
  long       layers with kernels of hundreds of weights or more
  pool       max and average pooling
  filter     SciPy's filters and filter2d on large pictures
  small      SciPy's filters on tiny arrays
  signal     convolution of 1-D signals
  fft        fftconvolve on audio, pictures, integers and complex numbers
  pictures   filter2d on 8-bit and 16-bit pictures, against OpenCV
  layouts    filters on arrays in Fortran order
  windows    medians, maxima and morphology
  fir        FIR filters and resampling
  skimage    scikit-image with patch_scipy, against itself without
  infer      inference of ResNets, AlexNet and a Go network
  mobile     inference of MobileNetV2
  start      from the start of Python to a network's first answer
  train      a training step of two plain CNNs
  modern     a training step of an EfficientNet, a ConvNeXt and a U-Net

examples:
  fastconv bench dense other --quick           the functions against PyTorch, in both memory orders
  fastconv bench dense --through convolution   packed weights, against PyTorch, ONNX Runtime, OpenVINO and ncnn
  fastconv bench pool --backward               forward then backward
  fastconv bench filter --peers opencv         against one library alone
  fastconv bench --case "conv2d 8x24x57x57 out=80 kernel=5 stride=2"
                                               your own shape, or any line of --list
  fastconv bench --sweep 1                     random cases of every function, worst first
  fastconv bench model.onnx                    your own file, or a folder of them, against the installed engines
  fastconv bench model.onnx --shape 1x3x320:640:32x320:640:32
                                               with a new size at every call
"""
_NOT_FOR_MODELS = ("case", "backward", "through", "layout", "dtype", "algorithms", "scaling", "memory", "plot")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = EXAMPLES, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument_group("cases").add_argument
    add("suites", nargs="*", metavar="SUITE", help="see below; or ONNX files, or folders of them")
    add(
        "--shape", action="append", default=[], help="of an ONNX file's input, such as 1x3x224x224; once for each input"
    )
    add("--case", action="append", default=[], help="a case of your own, written as --list prints it; repeatable")
    add("--sweep", type=int, metavar="SEED", help="draw random cases of every function")
    add("--count", type=count, default=400, help="how many cases a sweep draws (default: %(default)s)")
    add("-k", "--match", action="append", metavar="TEXT", help="keep the cases whose name holds TEXT; repeatable")
    add("--backward", action="store_true", help="all gradients of a convolution; forward then backward of a pool")
    add(
        "--through",
        choices=["convolution", "torch", "compile", "frozen", "patched"],
        help="where it applies, call fastconv.Convolution, fastconv.torch, torch.compile, freeze or patch_scipy",
    )
    add(
        "--layout", choices=["first", "last", "sliced", "fortran", "bigendian"], help="default: channels first and last"
    )
    add("--dtype", choices=["float32", "float64"], help="replace the dtype of every case")
    add(
        "--precision", choices=["full", "fast"], default="full", help="with fast, PyTorch and OpenVINO may use bfloat16"
    )
    add = parser.add_argument_group("peers").add_argument
    add("--peers", metavar="A,B", help="all, or some of torch, onnxruntime, openvino, ncnn, opencv, scipy, numpy")
    add("--algorithms", action="store_true", help="compare auto with every forced algorithm")
    add("--scaling", action="store_true", help="compare with fastconv on one thread")
    add("--memory", action="store_true", help="also measure the peak memory of training, in a new process for each")
    add = parser.add_argument_group("method").add_argument
    add("--threads", type=count, help="for every library (default: as `fastconv info` shows)")
    add("--isa", choices=runtime.instruction_sets(), help="hold fastconv and PyTorch to an instruction set")
    add("--quick", action="store_true", help="fewer and shorter rounds")
    add("--rounds", type=count, help="how many turns each library gets on each case")
    add = parser.add_argument_group("output").add_argument
    add("--list", action="store_true", help="print the cases and time nothing")
    add("--details", action="store_true", help="for the overview: each job's shapes, and every rival's time")
    add("--json", type=Path, metavar="FILE", help="also save every figure as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw the ratios (needs matplotlib)")


def chosen_cases(arguments: argparse.Namespace) -> "list[Case]":
    from fastconv.bench import suites, sweep
    from fastconv.bench.cases import Case

    changes = {name: value for name in ("backward", "through", "layout", "dtype") if (value := vars(arguments)[name])}
    changes |= {"fast": True} if arguments.precision == "fast" else {}
    names = arguments.suites or ([] if arguments.case or arguments.sweep is not None else ["overview"])
    cases = [case for name in names for case in suites.suite(name.lower(), **changes)]
    cases += [Case.parse(text).changed(**changes) for text in arguments.case]
    if arguments.sweep is not None:
        cases += [case.changed(**changes) for case in sweep.random_cases(arguments.sweep, arguments.count)]
    if arguments.match:
        names = [f"{case.name} {suites.OVERVIEW.get(case.name, '')}".lower() for case in cases]
        cases = [
            case
            for case, name in zip(cases, names, strict=True)
            if any(text.lower() in name for text in arguments.match)
        ]
        if not cases:
            raise ValueError(f"no case has {' or '.join(map(repr, arguments.match))} in its name; see --list")
    return cases


def _turns(arguments: argparse.Namespace) -> tuple[int, float]:
    """How many each library gets, and their seconds."""
    rounds, seconds = (3, 0.015) if arguments.sweep is not None else (3, 0.05) if arguments.quick else (5, 0.08)
    return arguments.rounds or rounds, seconds


def run_models(arguments: argparse.Namespace) -> None:
    from fastconv.bench import libraries, measure, model_files, models

    others = [name for name in arguments.suites if not model_files.is_path(name)]
    others += [f"--{name}" for name in _NOT_FOR_MODELS if vars(arguments)[name]]
    others += ["--sweep"] * (arguments.sweep is not None)
    if others:
        raise ValueError(f"ONNX files cannot be mixed with {', '.join(others)}")
    paths, shapes = model_files.find(arguments.suites), list(map(model_files.parse_shape, arguments.shape))
    paths = [path for path in paths if any(text.lower() in path.name.lower() for text in arguments.match or [""])]
    if not paths:
        raise ValueError(f"no file has {' or '.join(map(repr, arguments.match))} in its name; see --list")
    if arguments.list:
        print("\n".join(map(str, paths)))
        return
    peers = [name for name in libraries.named_peers(arguments.peers or "all") if name in models.PEERS]
    if arguments.peers and not peers:
        raise ValueError(f"ONNX files need one of the peers {', '.join(models.PEERS)}")
    threads = arguments.threads or fastconv.get_num_threads()
    method = measure.Method(
        threads, *_turns(arguments), peers, instruction_set=arguments.isa, precision=arguments.precision
    )
    versions, results = models.measure(paths, shapes, method)
    print(models.text(versions, method, results))
    if arguments.json:
        arguments.json.write_text(models.as_json(versions, method, results))
    if failed := sum(bool(result.faults) for result in results):
        raise ValueError(f"{failed} of {len(results)} models failed or gave values that differ")


def run(arguments: argparse.Namespace) -> None:
    from fastconv.bench import libraries, measure, model_files, report, suites

    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if any(name.lower() not in suites.SUITES and model_files.is_path(name) for name in arguments.suites):
        run_models(arguments)
        return
    if arguments.shape:
        raise ValueError("--shape is for ONNX files; a case has its shape in --case")
    cases = chosen_cases(arguments)
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    if all(missing := list(map(libraries.missing_packages, cases))):
        raise ImportError(f"{cases[0].name} needs more packages: pip install {' '.join(missing[0])}")

    is_sweep = arguments.sweep is not None
    is_overview = not (is_sweep or arguments.case) and [name.lower() for name in arguments.suites] in ([], ["overview"])
    peers = None
    if arguments.peers:
        peers = libraries.named_peers(arguments.peers)
    elif not is_sweep and (arguments.algorithms or arguments.scaling):
        peers = []
    elif is_overview:
        peers = libraries.named_peers("all")
    rounds, seconds = _turns(arguments)
    method = measure.Method(
        threads=arguments.threads or fastconv.get_num_threads(),
        rounds=rounds,
        seconds=seconds,
        peers=peers,
        algorithms=arguments.algorithms or is_sweep,
        # On small kernels the FFT is hundreds of times slower, and would take most of a sweep's time.
        least_fft_taps=1 if arguments.algorithms else 31,
        scaling=arguments.scaling,
        memory=arguments.memory,
        instruction_set=arguments.isa,
    )
    machine, results = measure.measure(cases, method)
    if is_sweep:
        results.sort(key=lambda result: result.ratio or 0)
    has_details = arguments.details or arguments.algorithms or arguments.scaling or arguments.memory
    is_plain = is_overview and not has_details and all(case.name in suites.OVERVIEW for case in cases)
    print((report.overview if is_plain else report.text)(machine, results))
    if arguments.json:
        arguments.json.write_text(report.as_json(machine, dataclasses.asdict(method), results))
    if arguments.plot:
        report.plot(machine, results, arguments.plot)
    if failed := sum(bool(result.faults) for result in results):
        raise ValueError(f"{failed} of {len(results)} cases failed or gave values that differ")
