"""Random cases of the kinds that people really run, across every function, precision and interface."""

import math
import random
from typing import Any

from fastconv.bench.cases import ACTIVATIONS, Case

CHANNELS = (1, 2, 3, 4, 8, 16, 17, 24, 32, 32, 48, 64, 64, 80, 96, 128, 128, 192, 256, 320, 512, 1024, 2048)
SIZES = {1: (16, 100_000), 2: (4, 512), 3: (4, 96)}
KERNELS = {1: (1, 2, 3, 3, 3, 5, 7, 9, 15, 31, 127, 512), 2: (1, 1, 2, 3, 3, 3, 3, 3, 5, 5, 7, 11), 3: (1, 3, 3, 3, 5)}
SIGNAL = ("convolve", "correlate", "convolve2d", "correlate2d", "fftconvolve", "oaconvolve")
NDIMAGE = {
    **dict.fromkeys(["convolve", "correlate", "convolve1d", "correlate1d"], "kernel"),
    **dict.fromkeys(["gaussian_filter", "gaussian_filter1d", "gaussian_laplace"], "sigma"),
    **dict.fromkeys(["uniform_filter", "uniform_filter1d"], "size"),
    **dict.fromkeys(["sobel", "prewitt", "laplace"], ""),
    "gaussian_gradient_magnitude": "sigma",
}
RANKS = (
    "median_filter",
    "median_filter",
    "median_filter",
    "rank_filter",
    "percentile_filter",
    "minimum_filter",
    "maximum_filter",
)
SHAPING = ("erosion", "dilation", "opening", "closing")
MORPHOLOGY = (
    *(f"{kind}_{name}" for kind in ("grey", "binary") for name in SHAPING),
    *("white_tophat", "black_tophat", "morphological_gradient"),
)
SMOOTHING = ("gaussian_filter", "gaussian_filter1d", "uniform_filter", "uniform_filter1d")
PICTURES = ("photo", "photo", "mask", "stars", "counts", "offset", "bell")
SOUNDS = ("audio", "drums", "counts", "offset", "bell")
POSITIVE_WEIGHTS = ("box", "disc", "gaussian", "psf", "tails")
SKIMAGE: dict[str, dict[str, Any]] = {
    "filters.gaussian": {"sigma": 2},
    "filters.sobel": {},
    "filters.median": {"kernel": 5, "weights": "disc"},
    "feature.canny": {"sigma": 2},
    "metrics.structural_similarity": {"data_range": 255},
    "morphology.white_tophat": {"kernel": 9, "weights": "disc"},
}
# These keep a case to a fraction of a second in the slowest peer.
MOST_VALUES = 4_000_000
MOST_MULTIPLICATIONS = {"float32": 2e9, "float64": 3e8, "filter": 3e7}


class _Draw(random.Random):
    """Each kind of case is a method, which returns None when what it drew is too large or cannot work."""

    def sometimes(self, chance: float, **options: object) -> dict[str, Any]:
        return options if self.random() < chance else {}

    def sizes(self, rank: int, least: int, most: int) -> tuple[int, ...]:
        """Sizes spread evenly in their logarithm; often a power of two, usually all alike."""
        size = math.exp(self.uniform(math.log(least), math.log(most)))
        if self.random() < 0.3:
            return (2 ** round(math.log2(size)),) * rank
        if self.random() < 0.6:
            return (round(size),) * rank
        return tuple(max(least, round(size * self.uniform(0.6, 1.4))) for _ in range(rank))

    def values(self, rank: int, chance: float) -> dict[str, Any]:
        return self.sometimes(chance, data=self.choice(SOUNDS if rank == 1 else PICTURES))

    def layer_input(self) -> tuple[int, tuple[int, ...], dict[str, Any]]:
        """A rank, a shape and the other fields of a convolution's or a pool's case."""
        rank = self.choice((1, 2, 2, 2, 3))
        shape = self.choice((1, 1, 1, 2, 4, 8, 16, 32, 64)), self.choice(CHANNELS), *self.sizes(rank, *SIZES[rank])
        fields = {"layout": self.choice(["first"] * 5 + ["last"] * 4 + ["sliced"]), "backward": self.random() < 0.3}
        return rank, shape, fields | self.sometimes(0.12, dtype="float64") | self.sometimes(0.05, through="torch")

    def convolution(self) -> Case | None:
        rank, shape, fields = self.layer_input()
        channels, kernel = shape[1], self.choice(KERNELS[rank])
        out = self.choice((channels, channels, min(2 * channels, 2048), self.choice(CHANNELS), self.choice(CHANNELS)))
        options = {"out": out, "kernel": kernel}
        if rank == 2 and kernel > 1:
            options |= self.sometimes(0.08, kernel=self.choice([(1, kernel), (kernel, 1)]))
        if channels > 1 and kernel > 1:
            groups = math.gcd(channels, out, self.choice((2, 4, 8, 32)))
            options |= self.sometimes(0.15, out=channels, groups=channels) or self.sometimes(0.1, groups=groups)
        transposed = self.random() < 0.15
        if transposed:
            stride = self.choice((1, 2, 2, 2, 4))
            options |= {"kernel": self.choice((max(stride, 3), stride, 2 * stride)), "stride": stride}
        else:
            stride = self.choice((2, 2, 2, min(max(kernel, 2), 4)))
            dilated = self.sometimes(0.15 * (kernel > 1), dilation=self.choice((2, 2, 3, 4, 8)))
            options |= self.sometimes(0.2, stride=stride) or dilated
            mode = self.choice(("reflect", "replicate", "circular"))
            options |= self.sometimes(0.15, padding=0) or self.sometimes(0.15 * (kernel > 1), padding_mode=mode)
        fields |= self.sometimes(0.12 * (fields.keys() <= {"layout", "backward"}), fast=True)
        is_fusable = not fields["backward"] and "through" not in fields and kernel**rank < 256
        activation = self.choice(("relu", "relu", "silu", self.choice(list(ACTIVATIONS))))
        options |= self.values(rank, 0.2) or self.sometimes(0.3 * is_fusable, activation=activation)
        case = Case(f"conv{'_transpose' * transposed}{rank}d", shape, options, **fields)
        positions = shape[0] * math.prod(shape[2:])
        strides = math.prod(case.per_axis("stride"))
        outputs = positions * strides if transposed else positions / strides
        weights = math.prod(case.weight_shapes[0])
        if (
            min(shape[2:]) <= options.get("dilation", 1) * (kernel - 1)
            or max(math.prod(shape), outputs * case.out_channels, weights) > MOST_VALUES
            or min(positions, outputs) * weights > MOST_MULTIPLICATIONS[case.dtype]
        ):
            return None
        return case.changed(**self.sometimes(0.25, through="convolution"))

    def pool(self) -> Case | None:
        rank, shape, fields = self.layer_input()
        function = f"{self.choice(('max', 'avg'))}_pool{rank}d"
        if math.prod(shape) > MOST_VALUES:
            return None
        if self.random() < 0.3:
            size = min(self.choice((1, 1, 2, 6, 7)), *shape[2:])
            return Case(f"adaptive_{function}", shape, {"output_size": size}, **fields).changed(through="")
        kernel, stride, padding = self.choice([(2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), (4, 4, 0)])
        options = {"kernel": kernel, "stride": stride, "padding": padding} | self.sometimes(0.15, ceil_mode=True)
        return Case(function, shape, options | self.values(rank, 0.2), **fields)

    def filter(self) -> Case | None:
        function = self.choice([f"signal.{name}" for name in SIGNAL] + [f"ndimage.{name}" for name in NDIMAGE])
        function = "filter2d" if self.random() < 0.15 else function
        module, _, name = function.rpartition(".")
        rank = 2 if name.endswith("2d") else self.choice((1, 1, 2) if module == "signal" else (1, 2, 2, 2, 3))
        shape = self.sizes(rank, *{1: (100, 1_000_000), 2: (8, 2048), 3: (8, 128)}[rank])
        kernel = self.choice({1: (3, 5, 15, 51, 255, 1001), 2: (3, 3, 5, 5, 7, 9, 15, 31), 3: (3, 3, 5)}[rank])
        dtype = self.choice(("float32", "float64"))
        options: dict[str, Any] = {"kernel": kernel}
        if module == "signal":
            options["mode"] = self.choice(("full", "same", "same", "valid"))
            options |= self.sometimes(0.6 * name.endswith("2d"), boundary=self.choice(("symm", "symm", "wrap")))
            dtype = self.choice([dtype] * 6 + ["uint8", "int16", "complex64", "complex128"])
        elif module == "ndimage":
            sizes = {"kernel": kernel, "size": kernel, "sigma": self.choice((0.8, 1, 1.5, 2, 3, 5, 10))}
            options = {key: value for key, value in sizes.items() if key == NDIMAGE[name]}
            options |= self.sometimes(0.5, mode=self.choice(("constant", "nearest", "mirror", "wrap")))
            options |= self.sometimes(name.endswith(("1d", "sobel", "prewitt")), axis=self.randrange(rank))
            dtype = self.choice([dtype] * 6 + ["uint8", "uint16", "uint16", "int16", "complex128"])
            # Slopes and sums do not fit the input's type.
            options |= self.sometimes(("int" in dtype) * (0.4 if name in SMOOTHING else 1), output="float32")
        else:
            shape += self.choice(((), (3,), (3,), (4,)))
            dtype = self.choice(("uint8", "uint8", "uint16", dtype))
            options |= self.sometimes(0.4, border=self.choice(("reflect", "edge")))
            options |= self.sometimes(0.5 * ("int" in dtype), dtype=dtype)
        if "complex" not in dtype:
            options |= self.values(rank, 0.6)
            options |= self.sometimes(0.4 * ("kernel" in options), weights=self.choice(POSITIVE_WEIGHTS))
        is_mean = module != "signal" and (name in SMOOTHING or "weights" in options)
        # The peers filter a mask of the valid pixels, which cannot tell a constant border from missing ones.
        if is_mean and "float" in dtype and options.get("mode") != "constant":
            options |= self.sometimes(0.25, nan_policy="omit")
        case = Case(function, shape, options, dtype, self.choice(["first"] * 17 + ["sliced", "sliced", "fortran"]))
        taps = kernel**case.rank if "kernel" in options else 8 * rank * options.get("sigma", 1)
        is_small = math.prod(shape) <= MOST_VALUES and math.prod(shape) * taps <= MOST_MULTIPLICATIONS["filter"]
        return case if is_small and kernel <= min(shape[:rank]) else None

    def window(self) -> Case | None:
        name = self.choice(
            self.choice(
                (RANKS, RANKS, MORPHOLOGY, MORPHOLOGY, ("minimum_filter1d", "maximum_filter1d", "medfilt", "medfilt2d"))
            )
        )
        rank = 2 if name == "medfilt2d" else self.choice((1, 2, 2, 2, 2, 3))
        shape = self.sizes(rank, *{1: (100, 1_000_000), 2: (16, 2048), 3: (8, 128)}[rank])
        size = self.choice({1: (3, 5, 51, 501), 2: (3, 3, 5, 5, 7, 15, 31), 3: (3, 3, 5)}[rank])
        if size > min(shape) or math.prod(shape) * size**rank > MOST_MULTIPLICATIONS["filter"] / 3:
            return None
        dtype, options = self.choice(("uint8", "uint16", "float32", "float64")), self.values(rank, 0.8)
        if name.startswith("medfilt"):
            return Case(f"signal.{name}", shape, options | {"kernel_size": size}, dtype)
        if name.startswith("binary"):
            return Case(f"ndimage.{name}", shape, {"data": "mask", "kernel": size, "weights": "disc"}, "bool")
        options |= self.sometimes(0.4 * (not name.endswith("1d")), kernel=size, weights="disc") or {"size": size}
        options |= {"rank_filter": {"rank": 1}, "percentile_filter": {"percentile": 20}}.get(name, {})
        if name in RANKS:
            dtype = self.choice([dtype] * 6 + ["int16", "int32"])
        if name in ("median_filter", "minimum_filter", "maximum_filter") and "float" in dtype:
            options |= self.sometimes(0.3, nan_policy="omit")
        return Case(f"ndimage.{name}", shape, options | self.sometimes(0.5, mode="nearest"), dtype)

    def fir(self) -> Case | None:
        taps, factor = self.choice((9, 31, 101, 255, 1001)), self.choice((2, 3, 4, 10))
        up, down = self.choice([(1, factor), (factor, 1), (2, 3), (160, 147), (160, 441)])
        functions: dict[str, dict[str, Any]] = {
            "upfirdn": {"kernel": taps, "up": up, "down": down},
            "resample_poly": {"up": up, "down": down},
            "decimate": {"q": factor, "ftype": "fir"},
            "lfilter": {"kernel": taps},
            "filtfilt": {"kernel": taps},
            "savgol_filter": {"window_length": min(taps, 51), "polyorder": self.choice((2, 3))},
        }
        name, options = self.choice(list(functions.items()))
        shape, axis = (self.choice((1, 2, 8, 64)), *self.sizes(1, 4000, 1_000_000)), self.choice((1, 1, 0))
        if math.prod(shape) * max(up / down, taps / 100, 1) > MOST_VALUES:
            return None
        dtype = self.choice(("float32", "float64"))
        if name in ("upfirdn", "resample_poly", "lfilter"):
            dtype = self.choice((dtype, dtype, dtype, "int16", "complex64"))
        options |= self.values(1, 0.6 * axis * (dtype != "complex64"))
        return Case(f"signal.{name}", shape if axis else shape[::-1], options | {"axis": axis}, dtype)

    def skimage(self) -> Case | None:
        name, options = self.choice(list(SKIMAGE.items()))
        options = options | {"data": self.choice(("photo", "photo", "counts"))}
        return Case(f"skimage.{name}", self.sizes(2, 64, 768), options, self.choice(("uint8", "uint16")))

    def classes(self) -> Case | None:
        """The scores or the labels of a batch of samples, or of their pixels."""
        count = self.choice((2, 10, 21, 100, 1000))
        sizes = self.choice([self.sizes(1, 1, 4096), (self.choice((1, 8)), *self.sizes(2, 32, 512))])
        if count * math.prod(sizes) > MOST_VALUES:
            return None
        if self.random() < 0.25:
            return Case("one_hot", sizes, {"num_classes": count, "axis": 1}, "int32")
        fields = self.sometimes(0.2, dtype="float64") | self.sometimes(0.4 * (len(sizes) > 1), layout="last")
        return Case("softmax", (sizes[0], count, *sizes[1:]), {"axis": 1}, **fields)

    def network(self) -> Case | None:
        """Without an interface's name, `fastconv.nn` trains and `fastconv.onnx.load` infers."""
        if self.random() < 0.45:
            name = self.choice(("digits", "photos", "efficientnet", "convnext", "unet"))
            function, through = "train", self.choice(("", "", "", "compile", "compile", "torch"))
            batch = self.choice({"digits": (8, 32, 100), "unet": (2, 4)}.get(name, (8, 16, 32)))
            sample: tuple[int, ...] = {"digits": (1, 28, 28), "unet": (3, 64, 64)}.get(name, (3, 32, 32))
        else:
            name = self.choice(("resnet18", "mobilenet_v2", "efficientnet", "convnext", "unet"))
            function, through = "infer", self.choice(("", "", "", "compile", "compile", "frozen"))
            sizes = self.sizes(2, 64, 256) if name in ("resnet18", "mobilenet_v2") else self.sizes(2, 32, 128)
            batch, sample = self.choice((1, 1, 2)), (3, *(size - size % 8 * (name == "unet") for size in sizes))
        options = self.sometimes(0.4 * (name in ("resnet18", "mobilenet_v2") and not through), quantized=True)
        fast = through != "torch" and not options and self.random() < 0.3
        return Case(function, (batch, *sample), {"network": name} | options, through=through, fast=fast)


def random_cases(seed: int, count: int) -> list[Case]:
    """Draw cases. A larger `count` begins with the same ones."""
    draw = _Draw(seed)
    shares = {draw.convolution: 94, draw.pool: 24, draw.filter: 44, draw.window: 18, draw.fir: 8}
    shares |= {draw.skimage: 3, draw.classes: 4, draw.network: 5}
    cases = []
    for _ in range(count):
        (kind,) = draw.choices(list(shares), list(shares.values()))
        while (case := kind()) is None:
            pass
        cases.append(case.changed(**draw.sometimes(0.15, through="patched")))
    return cases
