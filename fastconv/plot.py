"""Pictures of what a network has learned. Each function returns a matplotlib figure, and saves it if given a path."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.arrays import as_array
from fastconv._core.geometry import divide_up, whole_number
from fastconv.graph import Network
from fastconv.nn import History, Layer, Sequential, Sigmoid, Softmax
from fastconv.nn.weighted import Conv, Weighted

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError("plots need matplotlib: pip install matplotlib") from error

__all__ = ["feature_maps", "filters", "history", "predictions"]

#: The most panels in a figure.
MOST_PANELS = 1024

Path = str | os.PathLike[str] | None
# Names are users' text, in which a dollar sign starts no formula.
_TEXT: dict[str, Any] = {"size": 9, "parse_math": False}
_BLUE, _ORANGE = "#2a6fb0", "#d9730d"


def _grid(
    rows: int, columns: int, width: float, height: float, margin: float = 0, **options: Any
) -> tuple[Figure, Any]:
    if rows * columns > MOST_PANELS:
        raise ValueError(
            f"a figure has at most {MOST_PANELS} panels, and this would have {rows * columns}; ask for fewer"
        )
    figure = Figure(figsize=(columns * width + margin, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def _finished(figure: Figure, path: Path) -> Figure:
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure


def _stretched(values: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    return (values - values.min()) / (np.ptp(values) or 1)


def _draw_map(axes: Any, values: np.ndarray, **colours: Any) -> Any:
    """Draw a signal as a curve, an image as it is, and a volume as its middle slice."""
    axes.set(xticks=[], yticks=[])
    if values.ndim == 1:
        axes.plot(values, color=_BLUE, linewidth=1)
        return None
    return axes.imshow(values if values.ndim == 2 else values[len(values) // 2], interpolation="nearest", **colours)


def filters(
    source: Layer | ArrayLike,
    layer: str | None = None,
    *,
    count: int = 64,
    titles: Sequence[str] | None = None,
    path: Path = None,
) -> Figure:
    """Draw a convolution's filters.

    Filters of three channels are drawn in colour. Others show their strongest channel, red where it is positive.

    Parameters
    ----------
    source : Layer, or array_like of shape (filters, channels, *kernel)
    layer : str, optional
        The name of a convolution in the model. The first one by default.
    count : int
        The most filters to draw.
    titles : sequence of str, optional
        One for each filter.
    """
    if isinstance(source, Layer):
        convolutions = {name: each for name, each in source.named_layers() if isinstance(each, Conv)}
        layer = next(iter(convolutions), "") if layer is None else layer
        source = _named(convolutions, layer, "convolution").weight.data
    weights = as_array(source, "the filters")
    if not 3 <= weights.ndim <= 5 or not weights.size:
        raise ValueError(f"the filters must have shape (filters, channels, *kernel), got shape {weights.shape}")
    weights = weights[: whole_number(count, "count", 1)].astype(np.float64)
    columns = min(len(weights), max(8, math.isqrt(len(weights))))
    side = 2.0 if len(weights) <= 4 else 1.0
    figure, grid = _grid(divide_up(len(weights), columns), columns, side, side + 0.2, 0.8)
    strongest = np.square(weights).reshape(*weights.shape[:2], -1).sum(2).argmax(1)
    shown = weights[np.arange(len(weights)), strongest]
    limit, image = np.abs(shown).max() or 1, None
    for index, axes in enumerate(grid.flat):
        if index >= len(weights):
            axes.remove()
            continue
        if weights.ndim == 4 and weights.shape[1] == 3:
            axes.imshow(0.5 + np.moveaxis(weights[index], 0, -1) / (2 * np.abs(weights[index]).max() or 1))
            axes.set(xticks=[], yticks=[])
        else:
            image = _draw_map(axes, shown[index], cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set_title(titles[index] if titles is not None and index < len(titles) else str(index), **_TEXT)
    if image is not None:
        figure.colorbar(image, ax=figure.axes, shrink=0.8).ax.tick_params(labelsize=8)
    return _finished(figure, path)


def _named(found: Mapping[str, Any], name: str, kind: str) -> Any:
    if str(name) not in found:
        raise ValueError(f"there is no {kind} named {name!r}; choose from: {', '.join(found):.500}")
    return found[str(name)]


def feature_maps(
    source: Layer | Network | Mapping[str, ArrayLike],
    x: ArrayLike | None = None,
    layers: str | Sequence[str] | None = None,
    *,
    count: int = 8,
    path: Path = None,
) -> Figure:
    """Draw the channels that vary most in layers' outputs, for the first sample of a batch: a row for each layer.

    Parameters
    ----------
    source : Layer, Network, or dict of arrays of shape (batch, channels, *spatial)
        A model, or activations by name.
    x : array_like
        A batch, for a model.
    layers : str or sequence of str, optional
        Names. By default all of a dict's or a network's, or a model's outermost layers, if they have spatial axes.
    count : int
        The most channels to draw of each.
    """
    if isinstance(source, Layer | Network):
        if x is None:
            raise TypeError("the feature maps of a model need a batch x")
        found = source.activations(as_array(x, "x")[:1])
        names = list(source.children() if isinstance(source, Layer) else found)
    else:
        names, found = list(source), {name: as_array(values, name) for name, values in source.items()}
    found = {name: values[0] for name, values in found.items() if 3 <= values.ndim <= 5 and values.size}
    if layers is None:
        names = [name for name in names if name in found and found[name][0].size > 1]
    else:
        names = [layers] if isinstance(layers, str | int) else list(layers)
    if not names:
        raise ValueError("there is nothing to draw: no output has shape (batch, channels, *spatial)")
    chosen = [_named(found, name, "feature map") for name in names]
    columns = min(whole_number(count, "count", 1), max(map(len, chosen)))
    figure, grid = _grid(len(names), columns, 1.3, 1.5, 1.0)
    for row, name, maps in zip(grid, names, chosen, strict=True):
        channels = np.argsort(-maps.reshape(len(maps), -1).std(1, np.float64), kind="stable")
        for axes, channel in zip(row, channels, strict=False):
            _draw_map(axes, maps[channel], cmap="magma")
            axes.set_title(f"channel {channel}", size=8)
        for axes in row[len(maps) :]:
            axes.remove()
        row[0].set_ylabel(f"{name}\n{'x'.join(map(str, maps.shape))}", rotation=0, ha="right", va="center", **_TEXT)
    return _finished(figure, path)


def history(history: History, *, path: Path = None) -> Figure:
    """Draw the loss during a `fit`, and the validation accuracy if there is one."""
    if not isinstance(history, History):
        raise TypeError(f"history must be what fit returns, or model.history; got {type(history).__name__}")
    figure, (panels,) = _grid(1, 1 + bool(history.validation_accuracy), 4.6, 3.2)
    steps = np.arange(1, len(history.step_loss) + 1) / (history.steps[0] if history.steps else 1)
    panels[0].plot(steps, history.step_loss, color=_BLUE, alpha=0.2, linewidth=0.6, label="each batch")
    curves = [
        (panels[0], history.loss, _BLUE, "training"),
        (panels[0], history.validation_loss, _ORANGE, "validation"),
        (panels[-1], history.validation_accuracy, _ORANGE, "validation"),
    ]
    for axes, values, colour, label in curves:
        if values:
            axes.plot(range(1, len(values) + 1), values, color=colour, marker="o", markersize=3, label=label)
    for axes, name in zip(panels, ("loss", "validation accuracy"), strict=False):
        axes.set(xlabel="epoch" if history.steps else "step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    if history.validation_accuracy:
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    if min(history.step_loss, default=0) > 0:
        panels[0].set_yscale("log")
    panels[0].legend(frameon=False)
    return _finished(figure, path)


def _picture(image: ArrayLike) -> np.ndarray:
    values = as_array(image, "each image")
    if values.ndim == 3 and values.shape[-1] not in (1, 3, 4):
        values = np.moveaxis(values if len(values) in (1, 3, 4) else values[:1], 0, -1)
    if values.ndim not in (2, 3):
        raise ValueError(f"each image must have a height, a width and perhaps channels, got shape {values.shape}")
    return values if values.dtype == np.uint8 else _stretched(values)


def _last_layer(model: object) -> Any:
    while isinstance(model, Sequential) and model._is_built_in and len(model):
        model = model[-1]
    return model


def _probabilities(scores: np.ndarray, source: object) -> np.ndarray:
    """A model's last layer says what its outputs are, if it can. Otherwise their values do."""
    last, is_single = _last_layer(source), scores.shape[1] == 1
    if isinstance(last, Sigmoid | Softmax | Weighted) and last._is_built_in:
        are_logits = isinstance(last, Weighted)
    else:
        adds_up = is_single or np.allclose(scores.sum(1, np.float64), 1, atol=1e-3)
        are_logits = scores.min() < 0 or scores.max() > 1 or not adds_up
    return (Sigmoid() if is_single else Softmax()).predict(scores) if are_logits else scores


def predictions(
    source: Layer | Network | ArrayLike,
    images: Any = None,
    classes: Sequence[str] | None = None,
    *,
    k: int = 5,
    path: Path = None,
) -> Figure:
    """Draw the `k` likeliest classes of each sample as bars, beside its picture.

    Parameters
    ----------
    source : Layer, Network, or array_like of shape (samples, classes) or (classes,)
        A model, or its outputs. Unless they are probabilities already, their softmax is drawn, or the sigmoid of
        a single output. Values from 0 to 1 pass for probabilities, unless the model's last layer shows otherwise.
    images : array_like or list, optional
        A model's batch. With outputs, a picture for each sample, with channels first or last.
    classes : sequence of str, optional
        The name of each class.
    """
    outputs = source
    if isinstance(source, Layer | Network):
        if images is None:
            raise TypeError("the predictions of a model need a batch of images")
        outputs = source.predict(images) if isinstance(source, Layer) else source(images)
    scores = as_array(outputs, "the outputs")
    if scores.ndim == 1:
        scores, images = scores[None], images if images is None or len(images) == 1 else [images]
    if scores.ndim != 2 or not scores.size:
        raise ValueError(f"the outputs must have shape (samples, classes), got shape {scores.shape}")
    if classes is not None and len(classes) != scores.shape[1]:
        raise ValueError(f"classes must have a name for each of the {scores.shape[1]} outputs, got {len(classes)}")
    if images is not None and len(images) != len(scores):
        raise ValueError(f"images must have a picture for each of the {len(scores)} samples, got {len(images)}")
    scores = _probabilities(scores, source)
    k, widths = min(whole_number(k, "k", 1), scores.shape[1]), [1] if images is None else [1, 1.2]
    figure, grid = _grid(len(scores), len(widths), 2.8, max(1.5, 0.28 * k), 1.0, width_ratios=widths)
    for index, (row, shares) in enumerate(zip(grid, scores, strict=True)):
        if images is not None:
            row[0].imshow(_picture(images[index]), cmap="gray")
            row[0].set_axis_off()
        best, axes = np.argsort(-shares, kind="stable")[:k], row[-1]
        bars = axes.barh(range(k), shares[best], color=_BLUE)
        axes.bar_label(bars, [f"{share:.1%}" for share in shares[best]], padding=3, size=8)
        axes.set_yticks(range(k), [f"{label if classes is None else classes[label]!s:.40}" for label in best], **_TEXT)
        axes.set(xlim=(0, 1.2), xticks=[], ylim=(k - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return _finished(figure, path)
