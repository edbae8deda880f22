"""What one benchmark case is, how it is written, and the data that every library gets for it."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv.bench import data, networks
from fastconv.filters._filter2d import KERNELS

# A library's calls that compute one case, by name.
Ways = dict[str, Callable[[], Any]]
# A peer that would unfold the input into a larger matrix than this sits the case out.
MOST_UNFOLDED_BYTES = 2 << 30
FAMILIES = {
    "conv": r"conv(_transpose)?[123]d",
    "pool": r"(adaptive_)?(max|avg)_pool[123]d",
    "fir": r"signal\.(upfirdn|resample_poly|decimate|lfilter|filtfilt|savgol_filter)",
    "skimage": r"skimage\.\w+\.\w+",
    "window": r"ndimage\.((minimum|maximum|median|rank|percentile|grey|binary|morphological)_\w+|\w+_tophat)",
    "filter": r"(signal|ndimage)\.\w+|filter2d",
    "network": r"infer|start|train",
    "classes": r"softmax|one_hot",
}
FILTER_FAMILIES = ("filter", "window", "fir", "skimage")
DTYPES = ("float32", "float64", "complex64", "complex128", "uint8", "uint16", "int16", "int32", "bool")
LAYOUTS = ("first", "last", "sliced", "fortran", "bigendian")
INTERFACES = ("convolution", "torch", "compile", "frozen", "patched")
# The layer that computes each activation, in `fastconv.nn` and in PyTorch.
ACTIVATIONS = {
    **{name.lower(): name for name in ("ReLU", "ReLU6", "SiLU", "GELU", "Mish", "Sigmoid", "Tanh")},
    **{"leaky_relu": "LeakyReLU", "hard_swish": "Hardswish", "hard_sigmoid": "Hardsigmoid"},
}
# The options that name a kind of values. They and the sizes of the weights are not passed on to the function.
KINDS = {"data": ("noise", *data.INPUTS), "weights": ("noise", "self", *data.WEIGHTS)}
# With nan_policy=omit, this share of a float input is NaN.
MISSING_SHARE = 0.01
# The bare words of a case, and the field that each one sets.
WORDS: dict[str, tuple[str, Any]] = {
    **{word: ("dtype", word) for word in DTYPES},
    **{word: ("layout", word) for word in LAYOUTS},
    **{word: ("through", word) for word in INTERFACES},
    "backward": ("backward", True),
    "fast": ("fast", True),
}
# The options that shape the data: the least value of each, and whether it may differ between axes.
SIZE_OPTIONS = {
    **dict.fromkeys(("kernel", "stride", "dilation"), (1, True)),
    **dict.fromkeys(("out", "groups"), (1, False)),
    "padding": (0, True),
}


def _parse_value(text: str) -> Any:
    if re.fullmatch(r"\d+(x\d+)+", text):
        return tuple(map(int, text.split("x")))
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text, text)


def format_value(value: object) -> str:
    """An option's value as a case spells it."""
    return "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value).lower()


@dataclasses.dataclass(frozen=True)
class Case:
    """One call to time, written like ``conv2d 8x64x56x56 out=128 kernel=3 stride=2 float64 last backward``.

    That is the function, the input's shape, options, and any of `WORDS`. ``out`` and ``kernel`` give the shape of the
    weights, and ``data`` and ``weights`` the kind of values; other options go to the function. A convolution has a bias
    and, by default, padding that keeps the size. `peers` are a suite's own rivals, in place of the usual ones.
    """

    function: str
    shape: tuple[int, ...]
    options: dict[str, Any]
    dtype: str = "float32"
    layout: str = "first"
    through: str = ""
    backward: bool = False
    fast: bool = False  # precision="fast", against peers in bfloat16
    algorithm: str = ""
    peers: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def parse(cls, text: str) -> "Case":
        """The case that has this name."""
        match = re.fullmatch(r"\s*(\S+)\s+([1-9]\d*(?:[x,][1-9]\d*)*)(\s.*)?", text.lower())
        if not match:
            raise ValueError(f"a case is written like 'conv2d 8x64x56x56 out=128 kernel=3 stride=2', got {text!r}")
        options: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        for word in (match[3] or "").split():
            key, equals, value = word.partition("=")
            if equals:
                options[key] = _parse_value(value)
            elif word in WORDS:
                fields.update([WORDS[word]])
            else:
                raise ValueError(f"{word!r} in the case {text!r} is neither key=value nor one of {', '.join(WORDS)}")
        return cls(match[1], tuple(map(int, re.split("[x,]", match[2]))), options, **fields)

    def __post_init__(self) -> None:
        if self.family in ("conv", "pool") and self.rank != int(self.function[-2]):
            raise ValueError(f"{self.name}: the shape must be batch, channels and {self.function[-2]} sizes")
        if self.family == "conv" and "kernel" not in self.options:
            raise ValueError(f"{self.name}: give the kernel's size, as in kernel=3")
        for option, kinds in KINDS.items():
            if self.options.get(option, "noise") not in kinds:
                raise ValueError(f"{self.name}: {option}= must be one of {', '.join(kinds)}")
        if self.activation and (self.activation not in ACTIVATIONS or self.backward):
            raise ValueError(f"{self.name}: activation= is for a forward pass, and one of {', '.join(ACTIVATIONS)}")
        if self.through and not self._runs_through(self.through):
            raise ValueError(f"{self.name}: the word {self.through!r} does not apply to this call")
        if self.is_quantized and self.function != "infer":
            raise ValueError(f"{self.name}: quantized= is for infer")
        if self.function == "one_hot" and "num_classes" not in self.options:
            raise ValueError(f"{self.name}: give the number of classes, as in num_classes=10")
        has_kernel = self.is_filter and self.weight_shapes and not self.named_kernel
        if "weights" in self.options and not has_kernel:
            raise ValueError(f"{self.name}: weights= needs a filter and its size, as in kernel=3")
        for option, (least, is_per_axis) in SIZE_OPTIONS.items():
            sizes = self.per_axis(option) if is_per_axis else (self.options.get(option, 1),) * self.rank
            if len(sizes) != self.rank or not all(isinstance(size, int) and size >= least for size in sizes):
                choices = ", or one for each axis" * is_per_axis
                raise ValueError(f"{self.name}: {option} must be a whole number of at least {least}{choices}")
        if self.family == "network" and self.options.get("network") not in networks.NETWORKS:
            raise ValueError(f"{self.name}: network= must be one of {', '.join(networks.NETWORKS)}")

    def _runs_through(self, interface: str) -> bool:
        is_model = self.function in ("infer", "train") and not self.is_quantized
        return {
            "convolution": self.family == "conv" and not self.backward,
            "torch": is_model or (self.family in ("conv", "pool") and not self.activation),
            "compile": is_model,
            "frozen": is_model and self.function == "infer",
            "patched": self.function.startswith(("signal.", "ndimage.")) and "nan_policy" not in self.options,
        }.get(interface, True)

    def changed(self, **changes: Any) -> "Case":
        """A copy with those of the changes that apply to its kind of function."""
        changes_interface = "through" in changes and self._runs_through(changes["through"])
        through = changes["through"] if changes_interface else self.through
        has_channels = self.family in ("conv", "pool") or (self.function == "softmax" and len(self.shape) > 1)
        applies = {
            "dtype": self.family != "network",
            "layout": self.family != "network" and (has_channels or changes.get("layout") != "last"),
            "backward": self.family in ("conv", "pool") and through != "convolution" and not self.activation,
            "fast": self.family == "conv" or self.function in ("infer", "train"),
            "through": changes_interface,
        }
        return dataclasses.replace(self, **{name: value for name, value in changes.items() if applies[name]})

    @property
    def name(self) -> str:
        options = [f"{key}={format_value(value)}" for key, value in self.options.items()]
        words = [word for word, (field, value) in WORDS.items() if getattr(Case, field) != value == vars(self)[field]]
        return " ".join([self.function, format_value(self.shape), *options, *words])

    @property
    def family(self) -> str:
        for family, pattern in FAMILIES.items():
            if re.fullmatch(pattern, self.function):
                return family
        raise ValueError(f"cannot time {self.function!r}: try conv2d, max_pool2d, signal.convolve or filter2d")

    @property
    def is_filter(self) -> bool:
        return self.family in FILTER_FAMILIES

    @property
    def activation(self) -> str:
        return self.options.get("activation", "")

    @property
    def is_in_torch(self) -> bool:
        """Whether fastconv is called from PyTorch."""
        return self.through in ("torch", "compile")

    @property
    def is_quantized(self) -> bool:
        """Whether the network is an ONNX file in int8."""
        return bool(self.options.get("quantized"))

    @property
    def omits_nan(self) -> bool:
        return self.options.get("nan_policy") == "omit"

    @property
    def precision_option(self) -> dict[str, Any]:
        return {"precision": "fast"} if self.fast else {}

    @property
    def transposed(self) -> bool:
        return "transpose" in self.function

    @property
    def rank(self) -> int:
        """The number of axes that the kernel slides along."""
        if self.function.startswith("ndimage") and "axes" in self.options:
            return np.size(self.options["axes"])
        if self.family in ("fir", "classes"):
            return 1
        if self.is_filter:
            return 1 if self.function.endswith("1d") else 2 if self.function == "filter2d" else len(self.shape)
        return len(self.shape) - 2

    @property
    def named_kernel(self) -> str:
        """The name in ``kernel=blur``, if the function takes one."""
        kernel = self.options.get("kernel", "")
        return kernel if self.function == "filter2d" and kernel in KERNELS else ""

    def per_axis(self, option: str, default: int = 1) -> tuple[int, ...]:
        if option == "kernel" and self.named_kernel:
            return KERNELS[self.named_kernel].shape
        value = self.options.get(option, default)
        return value if isinstance(value, tuple) else (value,) * self.rank

    @property
    def groups(self) -> int:
        return self.options.get("groups", 1)

    @property
    def out_channels(self) -> int:
        return self.options.get("out", self.shape[1])

    @property
    def padding(self) -> tuple[int, ...]:
        """The elements that a convolution adds on each side."""
        if "padding" in self.options:
            return self.per_axis("padding")
        axes = zip(self.per_axis("kernel"), self.per_axis("dilation"), self.per_axis("stride"), strict=True)
        return tuple(max(gap * (size - 1) - self.transposed * (step - 1), 0) // 2 for size, gap, step in axes)

    @property
    def keywords(self) -> dict[str, Any]:
        """The function's keyword arguments."""
        keywords = {key: value for key, value in self.options.items() if key not in ("out", "kernel", *KINDS)}
        if self.family == "conv":
            keywords["padding"] = self.padding if len(set(self.padding)) > 1 else self.padding[0]
        if self.family == "pool" and "kernel" in self.options:
            keywords["kernel_size"] = self.options["kernel"]
        return keywords

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the arrays that follow the input: weights and bias, a filter's kernel, or none."""
        if self.family == "conv":
            whole, split = (self.out_channels, self.shape[1])[:: -1 if self.transposed else 1]
            return [(whole, split // self.groups, *self.per_axis("kernel")), (self.out_channels,)]
        if self.options.get("weights") == "self":
            return [self.shape]
        return [self.per_axis("kernel")] if self.is_filter and "kernel" in self.options else []

    @property
    def precision(self) -> str:
        """The float type that the sums need."""
        is_all_integers = np.dtype(self.dtype).kind in "iub" and self.options.get("weights") == "self"
        return "float64" if is_all_integers or self.dtype in ("float64", "complex128", "int32") else "float32"

    def arrays(self) -> list[np.ndarray]:
        """The input, then the arrays of `weight_shapes`. The same in every process."""
        random, kind = np.random.default_rng(1), self.options.get("weights", "noise")
        input = self.activations(self.shape, seed=0)
        if self.function == "one_hot":
            return [input.astype(np.int64) % self.options["num_classes"]]
        if self.omits_nan and input.dtype.kind == "f":
            input[np.random.default_rng(3).random(self.shape) < MISSING_SHARE] = np.nan
        if kind == "self" or self.named_kernel:
            return [input, input if kind == "self" else KERNELS[self.named_kernel]]
        if kind != "noise":
            # People write kernels in float64, but in scipy.signal that would decide the result's type.
            kernel = data.WEIGHTS[kind](self.weight_shapes[0], random)
            return [input, kernel.astype(self.precision) if self.function.startswith("signal") else kernel]
        weights = [
            np.empty(shape, self.dtype if input.dtype.kind == "c" else self.precision) for shape in self.weight_shapes
        ]
        for array in weights:
            data.fill(array, "noise", random)
        if weights:
            weights[0] /= math.sqrt(weights[0][0].size if self.family == "conv" else weights[0].size)
        return [input, *weights]

    def activations(self, shape: tuple[int, ...], seed: int = 2) -> np.ndarray:
        """Values of the case's kind, dtype and memory order."""
        stored = {"last": (shape[0], *shape[2:], *shape[1:2]), "sliced": (*shape[:-1], shape[-1] + 3)}
        stored_shape = stored.get(self.layout, tuple(shape))
        dtype = np.dtype(self.dtype).newbyteorder(">") if self.layout == "bigendian" else np.dtype(self.dtype)
        # NumPy's large arrays start 16 bytes into a cache line. Left to chance, that would vary between runs.
        size = math.prod(stored_shape) * dtype.itemsize
        memory = np.empty(size + 64, np.uint8)
        values = memory[(16 - memory.ctypes.data) % 64 :][:size].view(dtype)
        values = values.reshape(stored_shape, order="F" if self.layout == "fortran" else "C")
        data.fill(values, self.options.get("data", "noise"), np.random.default_rng(seed))
        if self.layout == "sliced":
            return values[..., 1:-2]
        return np.moveaxis(values, -1, 1) if self.layout == "last" else values

    def work(self, outputs: list[np.ndarray]) -> tuple[float, float]:
        """The FLOPs of plain direct sums (0 without weights), and the bytes that must be read and written once."""
        if self.family == "network":
            flops = networks.flops(self.options["network"], self.shape)
            return flops * {"infer": 1, "train": 3, "start": 0}[self.function], 0
        inputs, results = math.prod(self.shape), outputs[0].size
        weights = math.prod(self.weight_shapes[0]) if self.weight_shapes else 0
        moved = (inputs + weights) * np.dtype(self.dtype).itemsize + sum(output.nbytes for output in outputs)
        if weights and self.function.startswith("signal") and "axes" in self.options:
            weights = int(np.take(self.weight_shapes[0], self.options["axes"]).prod())
        if self.family in ("window", "skimage"):
            return 0, moved
        if self.family != "conv":
            return 2 * results * weights / self.options.get("up", 1), moved + self.backward * outputs[0].nbytes
        if self.backward and not self.transposed:
            axes = zip(self.shape[2:], self.padding, *map(self.per_axis, ("kernel", "dilation", "stride")), strict=True)
            sizes = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, pad, taps, gap, step in axes]
            results = self.shape[0] * self.out_channels * math.prod(sizes)
        positions = inputs / self.shape[1] if self.transposed else results / self.out_channels
        return 2 * positions * weights * (1 + self.backward), moved + self.backward * results * outputs[0].itemsize
