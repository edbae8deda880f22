"""One adapter for each library.

An adapter takes a case, a number of threads and a folder for files. It returns the library's ways to compute the
case, of which the fastest counts, or none if the library has no such function.
"""

import importlib
import importlib.metadata
import importlib.util
import math
import operator
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import EllipsisType, FrameType
from typing import Any, NamedTuple

import numpy as np

import fastconv
from fastconv._conv.routes import Route
from fastconv._core import runtime
from fastconv.bench import engines, filters, networks, scipy_calls, windows
from fastconv.bench.cases import MOST_UNFOLDED_BYTES, Case, Ways

# Past this many products, `numpy.convolve` takes seconds where an FFT takes milliseconds.
MOST_DIRECT_PRODUCTS = 5e9


def _fastconv(case: Case, threads: int, folder: Path) -> Ways:
    fastconv.set_num_threads(threads)
    if case.is_in_torch:
        return _torch(case, threads, folder, accelerated=True)
    if case.through == "frozen":
        return {"": partial(networks.build(case.options["network"]).freeze(**case.precision_option), *case.arrays())}
    if case.function in ("infer", "start"):
        return _engine(engines.load_fastconv, case, threads, folder)
    if case.through == "patched" or case.family == "skimage":
        return scipy_calls.patched(_scipy(case, threads, folder)[""])
    if case.family == "window":
        return windows.ways(case, fastconv.ndimage)
    if case.family == "fir":
        return {"": scipy_calls.fir_call(case, fastconv.signal)}
    if case.function == "train":
        return {"": training_step(case, threads)}
    input, *weights = case.arrays()
    arguments = [case.named_kernel] if case.named_kernel else weights
    keywords: dict[str, Any] = case.keywords | ({"algorithm": case.algorithm} if case.algorithm else {})
    keywords |= case.precision_option
    forward = partial(operator.attrgetter(case.function)(fastconv), input, *arguments, **keywords)
    call: Callable[..., Any] = forward
    if case.through == "convolution":
        call = partial(fastconv.Convolution(weights[0], weights[1], transposed=case.transposed, **keywords), input)
    elif case.backward:
        gradient = case.activations(forward().shape)
        call = partial(getattr(fastconv, f"{case.function}_backward"), gradient, input, *weights[:1], **keywords)
    if case.family == "conv":
        return {_algorithms(call): call}
    if not case.backward:
        return {"": call}
    if "max" not in case.function:
        return {"": lambda: (forward(), call())}
    return {
        "recomputed": lambda: (forward(), call()),
        "indices": lambda: ((pair := forward(return_indices=True))[0], call(indices=pair[1])),
    }


def training_step(case: Case, threads: int) -> Callable[[], float]:
    fastconv.set_num_threads(threads)
    nn, name, (input,) = fastconv.nn, case.options["network"], case.arrays()
    model, target = networks.build(name), networks.targets(name, input.shape)
    optimizer = nn.SGD(model.parameters(), lr=networks.LEARNING_RATE, momentum=networks.MOMENTUM)
    loss = nn.cross_entropy if target.ndim == 1 else nn.dice_loss
    step = partial(nn.train_step, model, optimizer, input, target, loss, **case.precision_option)
    step()
    return step


def _algorithms(call: Callable[[], Any]) -> str:
    """Watch which algorithms a call runs. `Convolution.explain` knows only the forward pass on packed weights."""
    names: dict[str, None] = {}

    def watch(frame: FrameType, event: str, argument: object) -> None:
        is_run = event == "call" and frame.f_code.co_name in ("run", "weight_gradient")
        if is_run and isinstance(route := frame.f_locals.get("self"), Route):
            names[route.algorithm] = None

    runtime.forget_plans()
    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(previous)
    return "+".join(names)


def _torch(case: Case, threads: int, folder: Path, accelerated: bool = False) -> Ways:
    from fastconv.bench import pytorch

    return pytorch.ways(case, threads, folder, accelerated)


def _is_plain_convolution(case: Case) -> bool:
    return case.family == "conv" and not (case.backward or case.transposed or "padding_mode" in case.options)


def _suits_engines(case: Case) -> bool:
    return _is_plain_convolution(case) and (case.dtype, case.layout) == ("float32", "first")


def _engine(load: engines.Loader, case: Case, threads: int, folder: Path) -> Ways:
    if not (_suits_engines(case) or case.function in ("infer", "start")):
        return {}
    from fastconv.bench import onnx_files

    path, input = onnx_files.save(case, folder), case.arrays()[0]
    if case.function == "start":
        return {"": engines.from_process_start(load, path, threads, input)}
    return {"": partial(load(path, threads, **case.precision_option), input)}


def _ncnn(case: Case, threads: int, folder: Path) -> Ways:
    if not _suits_engines(case) or case.rank != 2 or case.activation not in ("", "relu"):
        return {}
    import ncnn

    input, weight, bias = case.arrays()
    settings = {0: len(bias), 5: 1, 6: weight.size, 7: case.groups, 9: int(case.activation == "relu")}
    for key, sizes in enumerate([*map(case.per_axis, ("kernel", "dilation", "stride")), case.padding], start=1):
        settings[key + 10], settings[key] = sizes
    layer = "ConvolutionDepthWise" if case.groups > 1 else "Convolution"
    text = " ".join(f"{key}={value}" for key, value in settings.items())
    # Told the sizes, ncnn picks its best Winograd tile.
    hint = f"-23330=4,3,{case.shape[3]},{case.shape[2]},{case.shape[1]}"
    (folder / "ncnn.param").write_text(f"7767517\n2 2\nInput x 0 1 x {hint}\n{layer} y 1 1 x y {text}\n")
    (folder / "ncnn.bin").write_bytes(bytes(4) + weight.tobytes() + bias.tobytes())
    network = ncnn.Net()
    network.opt.num_threads = threads
    for shortcut in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
        setattr(network.opt, f"use_{shortcut}", False)
    if network.load_param(str(folder / "ncnn.param")) or network.load_model(str(folder / "ncnn.bin")):
        raise ValueError("ncnn cannot load the layer")

    def convolve(sample: ncnn.Mat) -> ncnn.Mat:
        extractor = network.create_extractor()
        extractor.input("x", sample)
        return extractor.extract("y")[1]

    samples = [ncnn.Mat(sample).clone() for sample in input]
    return {"": lambda: [convolve(sample) for sample in samples]}


def _opencv(case: Case, threads: int, folder: Path) -> Ways:
    return windows.opencv_ways(case, threads) if case.family == "window" else filters.opencv_ways(case, threads, folder)


def _scipy(case: Case, threads: int, folder: Path) -> Ways:
    if case.family == "filter":
        return filters.scipy_ways(case, threads)
    if case.family == "window":
        return windows.ways(case, importlib.import_module("scipy.ndimage"), is_peer=True)
    if case.family == "fir":
        return {"": scipy_calls.fir_call(case, importlib.import_module("scipy.signal"))}
    if case.family == "skimage":
        return {"": scipy_calls.skimage_call(case)}
    if case.function == "softmax":
        softmax = importlib.import_module("scipy.special").softmax
        return {"": partial(softmax, *case.arrays(), case.options.get("axis", -1))}
    if not _is_long(case):
        return {}
    import scipy.signal

    call = _channels_by_fft(case, scipy.signal.oaconvolve, *case.arrays())
    return {"oaconvolve": partial(filters.with_workers, threads, call)}


def _is_long(case: Case) -> bool:
    """Whether this is a convolution that someone might hand to SciPy's FFT."""
    is_dense = case.per_axis("stride") == case.per_axis("dilation") == (1,) * case.rank
    is_centred = _is_plain_convolution(case) and "padding" not in case.options and not case.activation
    return is_centred and is_dense and math.prod(case.per_axis("kernel")) >= 256


def _channels_by_fft(case: Case, convolve: Callable[..., np.ndarray], *arrays: np.ndarray) -> Callable[[], np.ndarray]:
    input, weight, bias = arrays
    axes = tuple(range(-case.rank, 0))
    # Batch, group, output channel, input channel: these four axes broadcast.
    signals = input.reshape(len(input), case.groups, 1, -1, *input.shape[2:])
    kernels = np.flip(weight, axes).reshape(1, case.groups, -1, *weight.shape[1:]).copy()
    sizes = zip(input.shape[2:], weight.shape[2:], case.padding, strict=True)
    kept: tuple[EllipsisType | slice, ...] = (..., *(slice(taps - 1 - pad, size + pad) for size, taps, pad in sizes))

    def call() -> np.ndarray:
        terms = convolve(signals, kernels, axes=axes)[kept]
        sums = terms.sum(axis=3) if weight.shape[1] > 1 else terms
        return sums.reshape(len(input), -1, *sums.shape[-case.rank :]) + np.expand_dims(bias, axes)

    return call


def _numpy(case: Case, threads: int, folder: Path) -> Ways:
    if case.function in filters.GENERAL_CONVOLUTIONS and case.rank == 1:
        signal, kernel = case.arrays()
        if signal.size * kernel.size > MOST_DIRECT_PRODUCTS or kernel.dtype.kind in "iub":
            return {}
        mode = case.options.get("mode", "full")
        return {"": partial(np.convolve, signal, filters.for_convolution(case, kernel), mode)}
    if case.family == "window":
        return windows.numpy_ways(case)
    if case.function == "one_hot":
        rows, (labels,) = np.eye(case.options["num_classes"], dtype=np.float32), case.arrays()
        return {"": lambda: np.moveaxis(rows.take(labels, axis=0), -1, case.options.get("axis", -1))}
    if not _is_plain_convolution(case) or case.activation:
        return {}
    if math.prod(case.shape[1:] + case.per_axis("kernel")) * np.dtype(case.dtype).itemsize > MOST_UNFOLDED_BYTES:
        return {}
    input, weight, bias = case.arrays()
    axes = tuple(range(1, case.rank + 1))
    spans = [gap * (taps - 1) + 1 for gap, taps in zip(case.per_axis("dilation"), weight.shape[2:], strict=True)]
    steps = tuple(slice(None, None, step) for step in (1, *case.per_axis("stride"), *case.per_axis("dilation")))
    matrices = weight.reshape(case.groups, -1, weight[0].size)

    def im2col(sample: np.ndarray) -> np.ndarray:
        padded = np.pad(sample, [(width, width) for width in (0, *case.padding)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)[steps]  # type: ignore[call-overload]
        columns = np.moveaxis(windows, axes, range(-case.rank, 0)).reshape(case.groups, weight[0].size, -1)
        return (matrices @ columns).reshape(len(bias), -1) + bias[:, None]

    return {"im2col": lambda: [im2col(sample) for sample in input]}


class Library(NamedTuple):
    ways: Callable[[Case, int, Path], Ways]
    modules: tuple[str, ...]
    title: str


LIBRARIES = {
    "fastconv": Library(_fastconv, ("fastconv",), "fastconv"),
    "torch": Library(_torch, ("torch",), "PyTorch"),
    "onnxruntime": Library(partial(_engine, engines.load_onnxruntime), ("onnxruntime", "onnx"), "ONNX Runtime"),
    "openvino": Library(partial(_engine, engines.load_openvino), ("openvino", "onnx"), "OpenVINO"),
    "ncnn": Library(_ncnn, ("ncnn",), "ncnn"),
    "opencv": Library(_opencv, ("cv2",), "OpenCV"),
    "scipy": Library(_scipy, ("scipy",), "SciPy"),
    "numpy": Library(_numpy, ("numpy",), "NumPy"),
}
# What pip calls the modules that it knows by another name.
PACKAGES = {"cv2": "opencv-python-headless", "skimage": "scikit-image"}
PEERS = list(LIBRARIES)[1:]


def _not_installed(modules: Iterable[str]) -> list[str]:
    """The packages of the missing modules."""
    return [PACKAGES.get(module, module) for module in dict.fromkeys(modules) if not importlib.util.find_spec(module)]


def is_installed(library: str) -> bool:
    return not _not_installed(LIBRARIES[library].modules)


def missing_packages(case: Case) -> list[str]:
    """What must be installed before fastconv itself can run the case."""
    needs = {
        "torch": case.is_in_torch,
        "onnx": case.function in ("infer", "start") and not case.through,
        "onnxruntime": case.is_quantized,
        "scipy": case.through == "patched",
        "skimage": case.family == "skimage",
    }
    return _not_installed(module for module, is_needed in needs.items() if is_needed)


def missing_rivals(case: Case) -> list[str]:
    """The packages that would bring the rest of the case's usual peers, the best known first."""
    return _not_installed(module for name in _rivals(case) for module in LIBRARIES[name].modules)


def version(library: str) -> str:
    """The version of a library that has been imported."""
    if library == "fastconv":
        return importlib.metadata.version(library)
    return str(importlib.import_module(LIBRARIES[library].modules[0]).__version__).split("-")[0]


def named_peers(text: str) -> list[str]:
    """The peers in a list such as ``torch,ncnn``, or all that are installed for ``all``."""
    names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if names == ["all"]:
        return list(filter(is_installed, PEERS))
    for name in names:
        if name not in PEERS:
            raise ValueError(f"there is no peer {name!r}; choose all, or from {', '.join(PEERS)}")
        if not is_installed(name):
            packages = " ".join(_not_installed(LIBRARIES[name].modules))
            raise ImportError(f"the peer {name} is not installed: pip install {packages}")
    return names


def usual_peers(case: Case) -> list[str]:
    """The installed libraries that someone would otherwise use for this case, or else NumPy."""
    return list(filter(is_installed, _rivals(case))) or ["numpy"]


def _rivals(case: Case) -> list[str]:
    if case.peers:
        names = list(case.peers)
    elif case.family in ("fir", "skimage"):
        names = ["scipy"]
    elif case.family in ("filter", "window"):
        # On a small input the question is only whether the drop-in costs anything.
        names = ["scipy"] if math.prod(case.shape) <= 64 * 64 and not case.omits_nan else ["scipy", "opencv", "numpy"]
    elif case.family == "classes":
        names = ["torch", "scipy", "numpy"]
    elif case.function in ("infer", "start") and not case.is_in_torch:
        names = ["torch"] * (not case.is_quantized) + ["onnxruntime", "openvino"]
    elif case.through == "convolution":
        names = ["torch", "onnxruntime", "openvino", "ncnn"]
    elif _is_long(case):
        # PyTorch has no FFT. On the longest kernels it takes seconds where SciPy takes milliseconds.
        names = ["scipy"] if math.prod(case.per_axis("kernel")) > 2048 else ["torch", "scipy"]
    else:
        names = ["torch"]
    return names
