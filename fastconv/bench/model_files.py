"""A user's ONNX files as cases: where they are, and what their inputs hold."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fastconv._core.geometry import Shape

#: The lengths that each axis may have.
Lengths = tuple[range, ...]
_MOST_DRAWN_SHAPES = 4096


def parse_shape(text: str) -> Lengths:
    """Such as ``1x3x224x224``. An axis written ``320:640:32`` has those lengths, the last included."""
    if not re.fullmatch(r"([1-9]\d*(:[1-9]\d*){0,2}(x(?!$)|$))*", text.lower()):
        raise ValueError(f"a shape is written like 1x3x224x224 or 1x3x48x100:700:4, got {text!r}")
    axes = [[int(number) for number in axis.split(":")] for axis in text.lower().split("x") if axis]
    lengths = tuple(range(axis[0], axis[:2][-1] + 1, *axis[2:]) for axis in axes)
    if not all(lengths):
        raise ValueError(f"a range of lengths must start with its smallest, got {text!r}")
    return lengths


def is_path(text: str) -> bool:
    return text.lower().endswith(".onnx") or Path(text).is_dir()


def find(texts: Sequence[str]) -> list[Path]:
    """The files that are named, and those in the folders that are."""
    found = []
    for path in map(Path, texts):
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".onnx") if path.is_dir() else [path]
        if not (files and files[0].is_file()):
            raise FileNotFoundError(f"there is no ONNX file {'in' if path.is_dir() else 'named'} {path}")
        found += files
    return found


def fitted(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Cropped or repeated to a shape."""
    for axis, length in enumerate(shape):
        if length != array.shape[axis]:
            array = array.take(np.arange(length), axis, mode="wrap")
    return array


@dataclasses.dataclass
class Inputs:
    """The values of a model's inputs, and the shapes to which they are fitted."""

    arrays: list[np.ndarray]
    lengths: list[Lengths]

    @property
    def vary(self) -> bool:
        return any(len(axis) > 1 for lengths in self.lengths for axis in lengths)

    def shapes(self) -> Iterator[list[Shape]]:
        """The shapes of each call. They repeat as late as they can, and inputs with equal ranges vary together."""
        generator, kinds = np.random.default_rng(0), list(dict.fromkeys(self.lengths))
        drawn = {
            tuple(tuple(axis[generator.integers(len(axis))] for axis in lengths) for lengths in kinds): None
            for _ in range(_MOST_DRAWN_SHAPES if self.vary else 1)
        }
        return itertools.cycle([[shapes[kinds.index(lengths)] for lengths in self.lengths] for shapes in drawn])


def inputs_of(path: Path, wanted: Sequence[Lengths]) -> Inputs:
    """The arrays in NAME.npz beside the model, or else noise. The first inputs get the `wanted` shapes."""
    from fastconv.onnx.data import DTYPES, declared_shape
    from fastconv.onnx.loading import parsed

    graph = parsed(str(path)).graph
    constants = {tensor.name for tensor in graph.initializer}
    declared = [value for value in graph.input if value.name not in constants]
    if len(wanted) > len(declared):
        raise ValueError(f"it has {len(declared)} inputs, but there are {len(wanted)} shapes")
    saved, inputs = _saved_arrays(path, [value.name for value in declared]), Inputs([], [])
    for value, array, lengths in itertools.zip_longest(declared, saved, wanted):
        shape = declared_shape(value) if array is None else array.shape
        if lengths is None:
            if shape is None or None in shape[1:]:
                raise ValueError(
                    f"it leaves the size of {value.name!r} open; give --shape, or {path.stem}.npz beside it"
                )
            lengths = tuple(range(n, n + 1) for n in (1 if length is None else length for length in shape))
        if shape is not None and len(shape) != len(lengths):
            raise ValueError(f"{value.name!r} has {len(shape)} axes, but its --shape has {len(lengths)}")
        dtype = DTYPES.get(value.type.tensor_type.elem_type, np.dtype(np.float32))
        if array is None:
            # Integers are mostly indices and lengths, for which 1 is safe.
            size = [axis[-1] for axis in lengths]
            array = np.random.default_rng(0).standard_normal(size) if dtype.kind == "f" else np.ones(size)
        inputs.arrays.append(np.asarray(array, dtype, "C"))
        inputs.lengths.append(lengths)
    return inputs


def _saved_arrays(path: Path, names: list[str]) -> list[np.ndarray]:
    """Variants such as NAME.fp16.onnx share NAME.npz."""
    for file in (path.with_suffix(".npz"), path.with_name(f"{path.name.partition('.')[0]}.npz")):
        if file.is_file():
            with np.load(file) as archive:
                if len(archive) != len(names):
                    raise ValueError(f"{file.name} has {len(archive)} arrays, for the inputs {names}")
                return [archive[key] for key in (names if set(names) == set(archive) else archive)]
    return []
