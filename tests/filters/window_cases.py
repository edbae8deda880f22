"""Random inputs and windows for the rank filters and morphology, and a reference that sorts every window."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PADDINGS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "float16",
    "uint32",
    "int32",
    "float32",
    "uint64",
    "int64",
    "float64",
]


def values(random, shape, dtype):
    """Over the whole range of the dtype, or with many ties."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < random.choice([0.1, 0.5, 0.9])
    if random.random() < 0.3:
        return random.integers(0, 4, shape).astype(dtype)
    if dtype.kind == "f":
        special = random.choice([0.0, -0.0, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal], shape)
        return np.where(random.random(shape) < 0.03, special, 100 * random.standard_normal(shape)).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def laid_out(random, array):
    """The same values in one of the layouts that people have."""
    choice = random.integers(9)
    if choice == 0:
        return np.asfortranarray(array)
    if choice == 1:
        return np.flip(np.flip(array).copy())
    if choice == 2:
        return np.repeat(array, 2, axis=-1)[..., ::2]
    return array.astype(array.dtype.newbyteorder()) if choice == 3 else array


def random_window(random, most_elements=3000):
    """An input's shape, and the keywords of a filter on it."""
    rank = random.choice([1, 2, 2, 2, 3, 3, 4])
    shape = random.integers(1, int(most_elements ** (1 / rank)) + 1, rank)
    axes = sorted(random.choice(rank, random.choice([rank, random.integers(1, rank + 1)]), replace=False).tolist())
    sides = random.integers(1, {1: 40, 2: 13, 3: 7, 4: 4}[len(axes)], len(axes))
    if len(axes) == 2 and random.random() < 0.3:
        sides[:] = random.choice([3, 5])
    footprint = random.random(sides) < random.choice([1, 1, 0.8, 0.3])
    footprint.flat[random.integers(footprint.size)] = True
    origin = [int(random.integers(-(side // 2), (side + 1) // 2)) for side in sides]
    mode = str(random.choice(list(PADDINGS)))
    return shape, {
        "footprint": footprint,
        "origin": origin,
        "axes": axes,
        "mode": mode,
        "cval": int(random.integers(2)),
    }


def windows(array, footprint, mode="reflect", cval=0, origin=None, axes=None):
    """Each window's elements, along a new last axis."""
    axes = range(array.ndim) if axes is None else axes
    margins = [(0, 0)] * array.ndim
    for axis, side, shift in zip(axes, footprint.shape, origin or [0] * len(axes), strict=True):
        margins[axis] = (side // 2 + shift, side - 1 - side // 2 - shift)
    padded = np.pad(array, margins, PADDINGS[mode], **({"constant_values": cval} if mode == "constant" else {}))
    return sliding_window_view(padded, footprint.shape, tuple(axes))[..., footprint]


def ranked(array, rank, **window):
    return np.sort(windows(array, **window))[..., rank]


def disc(side, rank=2):
    return ((np.indices((side,) * rank) - side // 2) ** 2).sum(axis=0) <= (side // 2) ** 2
