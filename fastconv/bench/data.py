"""Inputs and kernels of the kinds that people bring, made from a seed.

Noise alone hides what a filter does with flat areas, offsets, exact zeros and values that span many decades.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from fastconv._core.geometry import Shape

SAMPLE_RATE = 48_000


def _squared_radius(shape: Shape, reach: float) -> np.ndarray:
    """The squared distance from the centre, where every axis runs from -reach to reach."""
    axes = np.ix_(*(np.linspace(-reach, reach, size) * (size > 1) for size in shape))
    return np.asarray(sum(axis**2 for axis in axes))


def _clouds(shape: Shape, random: Generator, slope: float) -> np.ndarray:
    """Noise of unit variance whose amplitude falls as frequency to the power of `slope`."""
    spectrum = np.fft.rfftn(random.standard_normal(shape, np.float32))
    axes = np.ix_(*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1]))
    spectrum *= (sum(axis**2 for axis in axes) + (4 / max(shape)) ** 2) ** (-slope / 2)
    values = np.fft.irfftn(spectrum, shape, range(len(shape)))
    return (values - values.mean()) / (values.std() or 1)


def _photo(shape: Shape, random: Generator) -> np.ndarray:
    """Regions with sharp edges, a 1/f texture and a sensor's noise, with some highlights and shadows clipped."""
    regions, texture = np.round(_clouds(shape, random, 2)), _clouds(shape, random, 1)
    return np.clip(0.5 + 0.17 * regions + 0.08 * texture + random.normal(0, 0.005, shape), 0, 1)


def _mask(shape: Shape, random: Generator) -> np.ndarray:
    """Blobs that cover about a third of the picture."""
    return (_clouds(shape, random, 1.7) > 0.5).astype(float)


def _stars(shape: Shape, random: Generator) -> np.ndarray:
    """One pixel in 2,000 is lit, with a brightness that spans four decades. The rest are zero."""
    values = np.zeros(shape)
    count = values.size // 2000 + 1
    values.flat[random.integers(values.size, size=count)] = 10 ** random.uniform(-4, 0, count)
    return values


def _counts(shape: Shape, random: Generator) -> np.ndarray:
    """Photons or events: Poisson draws whose mean runs from 0.1 in the shadows to 100 in the highlights."""
    return random.poisson(0.1 * 1000 ** _photo(shape, random))


def _bell(shape: Shape, _: Generator) -> np.ndarray:
    """exp(-t²/2), out to where it underflows. Its peak is 1 even where few samples all miss the centre."""
    squares = _squared_radius(shape, 40)
    return np.exp((squares.min() - squares) / 2)


def _audio(shape: Shape, random: Generator) -> np.ndarray:
    """Loud tones and noise along the last axis, limited to full scale."""
    seconds = np.arange(shape[-1]) / SAMPLE_RATE
    tones = sum(np.sin(2 * np.pi * pitch * seconds) for pitch in 55 * 2 ** random.uniform(0, 6, 6))
    return np.tanh(0.4 * tones + random.normal(0, 0.1, shape))


def _drums(shape: Shape, random: Generator) -> np.ndarray:
    """Two hits a second along the last axis, each of which dies away by 140 dB."""
    beats = 2 * np.arange(shape[-1]) / SAMPLE_RATE
    return random.uniform(-1, 1, shape) * 1e-7 ** (beats % 1)


def _normalized(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


# Full scale is 1, but for counts. Sounds swing both ways, and the others are never negative.
SOUNDS = {"audio": _audio, "drums": _drums}
INPUTS: dict[str, Callable[[Shape, Generator], np.ndarray]] = {
    "photo": _photo,
    "mask": _mask,
    "stars": _stars,
    "counts": _counts,
    # A faint signal on a large background, as from a camera's dark level or a barometer.
    "offset": lambda shape, random: 0.8 + random.normal(0, 0.01, shape),
    **SOUNDS,
    "bell": _bell,
}
WEIGHTS: dict[str, Callable[[Shape, Generator], np.ndarray]] = {
    "box": lambda shape, _: _normalized(np.ones(shape)),
    "disc": lambda shape, _: (_squared_radius(shape, 1) <= 1 + 1e-9).astype(float),
    # Three deviations on each side: 7 taps are a sigma of 1.
    "gaussian": lambda shape, _: _normalized(np.exp(-_squared_radius(shape, 3) / 2)),
    # A telescope's point spread function (Moffat's), which is not separable.
    "psf": lambda shape, _: _normalized((1 + _squared_radius(shape, 6)) ** -2.5),
    # exp(-|t|)
    "tails": lambda shape, _: np.exp(-np.sqrt(_squared_radius(shape, 20))),
    # Noise that dies away by 60 dB.
    "reverb": lambda shape, random: random.normal(0, 0.02, shape) * np.geomspace(1, 1e-3, shape[-1]),
}


def fill(values: np.ndarray, kind: str, random: Generator) -> None:
    """Fill an array with noise or one of `INPUTS`. An integer type gets its whole range, unless it holds counts."""
    dtype = values.dtype.newbyteorder("=")
    if kind != "noise":
        made = INPUTS[kind](values.shape, random)
        if dtype.kind in "ub" and kind in SOUNDS:
            made = (made + 1) / 2
        if dtype.kind in "iub":
            most = 1 if dtype.kind == "b" else np.iinfo(dtype).max
            made = np.minimum(made, most) if kind == "counts" else np.rint(made * most)
        values[...] = made
    elif dtype.kind in "fc":
        parts = 2 if dtype.kind == "c" else 1
        noise = random.standard_normal(parts * values.size, np.finfo(dtype).dtype)
        values[...] = noise.view(dtype).reshape(values.shape)
    else:
        most = 1 if dtype.kind == "b" else np.iinfo(dtype).max
        values[...] = random.integers(-most * (dtype.kind == "i"), most, values.shape, dtype, endpoint=True)
