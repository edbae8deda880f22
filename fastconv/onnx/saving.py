"""Write a model of `fastconv.nn` as an ONNX file."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastconv.nn import Layer

InputShape = Sequence[int | None]


def export(
    model: "Layer",
    path: str | os.PathLike[str],
    input_shape: InputShape | Sequence[InputShape] | None = None,
    *,
    dynamic_batch: bool = True,
) -> None:
    """Write what ``model.predict`` computes as an ONNX file of opset 17, in float32.

    Parameters
    ----------
    input_shape : shape, or a list with one for each input
        That of a batch, as for `Layer.summary`. By default it follows from the model's `input_format`.
    dynamic_batch : bool
        The file takes any length along the first axis. With False, it takes only that of `input_shape`.

    Raises
    ------
    ValueError
        If a `forward` cannot be traced, or does other work for another batch size. It names the layer.
    """
    # Running a model needs none of these, and they take long to import.
    from fastconv._core.files import draft_of
    from fastconv.nn.files import destination
    from fastconv.onnx._exporting import model_proto

    proto = model_proto(model, input_shape, dynamic_batch)
    with draft_of(destination(path)) as draft:
        draft.write_bytes(proto.SerializeToString())
