"""Pictures of what a network has learned.

Each function returns a matplotlib figure. It saves it if given a path, and otherwise shows it in a notebook.
"""

import base64
import io
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.arrays import as_array, check_real
from fastconv._core.geometry import divide_up, whole_number
from fastconv.graph import Network
from fastconv.nn import History, Layer
from fastconv.nn._ends import gives_logits, probabilities
from fastconv.nn.weighted import Conv, Conv1d

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError("plots need matplotlib: pip install matplotlib") from error

__all__ = ["feature_maps", "filters", "history", "matrices", "predictions"]

#: The most panels in a figure.
MOST_PANELS = 1024

Path = str | os.PathLike[str] | None
# Names are users' text, in which a dollar sign starts no formula.
_TEXT: dict[str, Any] = {"size": 9, "parse_math": False}
_BLUE, _ORANGE = "#2a6fb0", "#d9730d"
_DPI = 110
_MOST_NUMBERED_SIDE, _MOST_NUMBERED_WEIGHTS, _NUMBER_INCHES = 16, 200, 0.45


class _Figure(Figure):
    """A figure that a notebook shows without pyplot: when it is made, and as a cell's result if that is news."""

    _shown_in: object = None  # the number of a cell

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=_DPI)
        return file.getvalue()

    def _ipython_display_(self) -> None:
        shell = _shell()
        if self.stale or self._shown_in != shell.execution_count:
            shell.display_pub.publish(
                {"image/png": base64.b64encode(self._repr_png_()).decode(), "text/plain": repr(self)}
            )
            self._shown_in, self.stale = shell.execution_count, False


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _grid(
    rows: int, columns: int, width: float, height: float, margin: float = 0, **options: Any
) -> tuple[_Figure, Any]:
    if rows * columns > MOST_PANELS:
        raise ValueError(
            f"a figure has at most {MOST_PANELS} panels, and this would have {rows * columns}; ask for fewer"
        )
    figure = _Figure(figsize=(columns * width + margin, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def _finished(figure: _Figure, path: Path) -> Figure:
    if path is not None:
        figure.savefig(path, dpi=_DPI)
    elif hasattr(_shell(), "kernel"):
        figure._ipython_display_()
    return figure


def _stretched(values: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    return (values - values.min()) / (np.ptp(values) or 1)


def _is_signal(values: np.ndarray) -> bool:
    return values.size > 1 and max(values.shape) == values.size


def _has_room_for_numbers(values: np.ndarray) -> bool:
    return values.ndim <= 2 and max(values.shape, default=1) <= _MOST_NUMBERED_SIDE


def _signed_colours(values: np.ndarray) -> dict[str, Any]:
    limit = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}


def _draw_map(axes: Any, values: np.ndarray, **colours: Any) -> Any:
    """Draw a signal as a curve, an image as it is, and a volume as its middle slice."""
    axes.set(xticks=[], yticks=[])
    if values.ndim == 1 or _is_signal(values):
        axes.plot(values.reshape(-1), color=_BLUE, linewidth=1, marker="." if values.size <= 32 else "")
        return None
    return axes.imshow(values if values.ndim == 2 else values[len(values) // 2], **colours)


def _draw_numbers(axes: Any, values: np.ndarray, **colours: Any) -> None:
    """Draw a small matrix as a table, with a colour behind each number."""
    values = np.atleast_2d(values)
    image = axes.imshow(values, interpolation="nearest", **colours)
    axes.set(xticks=[], yticks=[])
    for lines, length in zip((axes.axhline, axes.axvline), values.shape, strict=True):
        for position in range(1, length):
            lines(position - 0.5, color="white", linewidth=1)
    # About three digits of the largest, so that rounding errors show as zeros.
    largest = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    decimals = max(2 - math.floor(math.log10(largest) + 0.001), 0)
    for (row, column), value in np.ndenumerate(values):
        text = f"{round(value, decimals) + 0:g}" if 1e-3 <= largest < 1e5 else f"{value:.1e}" if value else "0"
        is_dark = np.isfinite(value) and np.dot(image.to_rgba(value)[:3], (0.3, 0.59, 0.11)) < 0.5
        size = min(46 / len(text), 8.5)
        axes.text(column, row, text, ha="center", va="center", size=size, color="white" if is_dark else "black")


def matrices(*arrays: ArrayLike, titles: Sequence[str] | None = None, path: Path = None) -> Figure:
    """Draw plain arrays side by side, such as an image, a kernel and their convolution.

    One of up to 16 rows and columns shows its numbers. A larger matrix is a picture, and a longer signal a curve.
    Red is positive and blue negative, but a large picture without negative values is grey.
    """
    shown = [_real(array, "each array") for array in arrays]
    if not shown or not all(values.ndim <= 2 and values.size for values in shown):
        raise ValueError(f"pass matrices or signals that are not empty, got shapes {[each.shape for each in shown]}")
    sizes: list[Any] = [
        np.multiply(np.atleast_2d(values).shape, _NUMBER_INCHES) if _has_room_for_numbers(values) else (2.8, 3.4)
        for values in shown
    ]
    heights, widths = np.transpose(sizes)
    figure, (row,) = _grid(1, len(shown), widths.mean() + 0.3, heights.max() + 0.5, 0.2, width_ratios=widths)
    for index, (axes, values) in enumerate(zip(row, shown, strict=True)):
        colours = _signed_colours(values)
        if _has_room_for_numbers(values):
            _draw_numbers(axes, values, **colours)
        elif _is_signal(values):
            axes.plot(values.reshape(-1), color=_BLUE, linewidth=1)
        else:
            image = _draw_map(axes, values, **(colours if (values < 0).any() else {"cmap": "gray"}))
            figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1))).ax.tick_params(labelsize=8)
        axes.tick_params(labelsize=8)
        axes.set_title(_title(titles, index, "x".join(map(str, np.atleast_2d(values).shape))), **_TEXT)
    return _finished(figure, path)


def _real(value: object, name: str) -> np.ndarray:
    values = as_array(value, name)
    check_real(values.dtype, name)
    return values.astype(np.float64)


def _title(titles: Sequence[str] | None, index: int, default: object) -> str:
    titles = [titles] if isinstance(titles, str) else titles
    return str(titles[index] if titles is not None and index < len(titles) else default)


def filters(
    source: Layer | ArrayLike,
    layer: str | None = None,
    *,
    count: int = 64,
    titles: Sequence[str] | None = None,
    path: Path = None,
) -> Figure:
    """Draw a convolution's filters.

    Filters of three channels are drawn in colour. Others show their strongest channel, red where it is positive. A
    few small filters of one channel show their numbers, and those of a 1-D convolution are curves.

    Parameters
    ----------
    source : Layer, or array_like of shape (filters, channels, *kernel), or one plain kernel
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
    weights = _real(source, "the filters")
    if weights.ndim in (1, 2):
        return matrices(weights, titles=titles, path=path)
    if not 3 <= weights.ndim <= 5 or not weights.size:
        raise ValueError(f"the filters must have shape (filters, channels, *kernel), got shape {weights.shape}")
    weights = weights[: whole_number(count, "count", 1)]
    strongest = np.square(weights).reshape(*weights.shape[:2], -1).sum(2).argmax(1)
    shown = weights[np.arange(len(weights)), strongest]
    has_numbers = weights.ndim == 4 and weights.size == shown.size <= _MOST_NUMBERED_WEIGHTS
    columns = min(len(weights), max(8, math.isqrt(len(weights))))
    height = width = 2.0 if len(weights) <= 4 else 1.0
    if has_numbers := has_numbers and _has_room_for_numbers(shown[0]):
        height, width = np.multiply(shown.shape[1:], _NUMBER_INCHES) + 0.15
        columns = min(columns, 4)
    figure, grid = _grid(divide_up(len(weights), columns), columns, width, height + 0.2, 0 if has_numbers else 0.8)
    colours, image = _signed_colours(shown), None
    for index, axes in enumerate(grid.flat):
        if index >= len(weights):
            axes.remove()
            continue
        if has_numbers:
            _draw_numbers(axes, shown[index], **colours)
        elif weights.ndim == 4 and weights.shape[1] == 3:
            axes.imshow(0.5 + np.moveaxis(weights[index], 0, -1) / (2 * np.abs(weights[index]).max() or 1))
            axes.set(xticks=[], yticks=[])
        elif (image := _draw_map(axes, shown[index], **colours)) is None:
            axes.axhline(0, color="0.8", linewidth=0.6, zorder=0)
            axes.set_ylim(1.1 * colours["vmin"], 1.1 * colours["vmax"])
        axes.set_title(_title(titles, index, index), **_TEXT)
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

    Layers with the same number of channels show the same ones, so that a channel stays in its column.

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
    kinds: dict[str, str] = {}
    if isinstance(source, Layer | Network):
        if x is None:
            raise TypeError("the feature maps of a model need a batch x")
        found = source.activations(as_array(x, "x")[:1])
        if isinstance(source, Network):
            names, kinds = list(found), source.kinds
        else:
            found = found or {"output": source.predict(as_array(x, "x")[:1])}
            names = list(source.children() or found)
            kinds = {name or "output": type(layer).__name__ for name, layer in source.named_layers()}
    elif not isinstance(source, Mapping):
        raise TypeError(f"source must be a model or a dict of arrays, got {type(source).__name__}; see plot.matrices")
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
    are_signals = all(_is_signal(maps[0]) for maps in chosen)
    figure, grid = _grid(len(names), columns, *((1.9, 1.1) if are_signals else (1.3, 1.5)), 1.2)
    channels = _liveliest_channels(chosen, columns)
    for row, name, maps in zip(grid, names, chosen, strict=True):
        for axes, channel in zip(row, channels[len(maps)], strict=False):
            _draw_map(axes, maps[channel], cmap="magma")
            axes.set_title(f"channel {channel}", size=8)
        for axes in row[len(maps) :]:
            axes.remove()
        label = f"{name}: {kinds[str(name)]}" if str(name) in kinds else name
        label = f"{label!s:.60}\n{'x'.join(map(str, maps.shape))}"
        row[0].set_ylabel(label, rotation=0, ha="right", va="center", **_TEXT)
    return _finished(figure, path)


def _liveliest_channels(layers: list[np.ndarray], count: int) -> dict[int, np.ndarray]:
    """For each number of channels, those that vary most in all the layers that have so many; in order, if all fit."""
    scores: dict[int, np.ndarray] = {}
    for maps in layers:
        deviations = np.nan_to_num(maps.reshape(len(maps), -1).std(1, np.float64))
        scores[len(maps)] = scores.get(len(maps), 0) + deviations / (deviations.max() or 1)
    return {
        total: np.argsort(-score, kind="stable")[:count] if total > count else np.arange(total)
        for total, score in scores.items()
    }


def history(history: History, *, path: Path = None) -> Figure:
    """Draw the loss during a `fit`, and the accuracy and the metrics if there are any."""
    if not isinstance(history, History):
        raise TypeError(f"history must be what fit returns, or model.history; got {type(history).__name__}")
    measures = [("loss", history.loss, history.validation_loss)]
    if history.accuracy:
        measures.append(("accuracy", history.accuracy, history.validation_accuracy))
    measures += [(name, values, history.validation_metrics.get(name, [])) for name, values in history.metrics.items()]
    figure, (panels,) = _grid(1, len(measures), 4.6, 3.2)
    steps = np.arange(1, len(history.step_loss) + 1)
    epochs = np.interp(steps, [0, *history.steps], range(len(history.steps) + 1)) if history.steps else steps
    epochs += (steps - history.steps[-1]).clip(0) / history.steps[0] if history.steps else 0  # of a stopped epoch
    panels[0].plot(epochs, history.step_loss, color=_BLUE, alpha=0.2, linewidth=0.6, label="each batch")
    for axes, (name, training, validation) in zip(panels, measures, strict=True):
        for values, colour, label in ((training, _BLUE, "training"), (validation, _ORANGE, "validation")):
            if values:
                axes.plot(range(1, len(values) + 1), values, color=colour, marker="o", markersize=3, label=label)
        if history.best_epoch is not None:
            axes.axvline(history.best_epoch + 1, color="0.6", linestyle=":", label="best epoch")
        axes.set_xlabel("epoch" if history.steps else "step")
        axes.set_ylabel(name, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    if history.accuracy:
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    if min(history.step_loss, default=0) > 0:
        panels[0].set_yscale("log")
    panels[0].legend(frameon=False)
    return _finished(figure, path)


def _draw_sample(axes: Any, sample: ArrayLike, takes_signals: bool) -> None:
    """Draw signals as curves, and anything else as a picture. A few long rows pass for signals."""
    values = as_array(sample, "each image")
    if values.ndim == 1 or (values.ndim == 2 and (takes_signals or values.shape[1] >= 8 * len(values) <= 128)):
        axes.plot(values.T, linewidth=1)
    else:
        axes.imshow(_picture(values), cmap="gray")
    axes.set_axis_off()


def _picture(values: np.ndarray) -> np.ndarray:
    if values.ndim == 3 and values.shape[-1] not in (1, 3, 4):
        values = np.moveaxis(values if len(values) in (1, 3, 4) else values[:1], 0, -1)
    if values.ndim not in (2, 3):
        raise ValueError(f"each image must have a height, a width and perhaps channels, got shape {values.shape}")
    return values if values.dtype == np.uint8 else _stretched(values)


def predictions(
    source: Layer | Network | ArrayLike,
    images: Any = None,
    classes: Sequence[str] | None = None,
    *,
    k: int = 5,
    logits: bool | None = None,
    path: Path = None,
) -> Figure:
    """Draw the `k` likeliest classes of each sample as bars, beside its picture or its signals.

    Parameters
    ----------
    source : Layer, Network, or array_like of shape (samples, classes) or (classes,)
        A model, or its outputs. Unless they are probabilities already, their softmax is drawn, or the sigmoid of
        a single output. Values from 0 to 1 pass for probabilities, unless the model's last layer shows otherwise.
    images : array_like or list, optional
        A model's batch. With outputs, a picture for each sample, with channels first or last.
    classes : sequence of str, optional
        The name of each class. By default, a model's `class_names`.
    logits : bool, optional
        Whether the outputs are logits, in place of that guess.
    """
    outputs, takes_signals = source, False
    if isinstance(source, Layer):
        classes = source.class_names if classes is None else classes
        takes_signals = any(isinstance(layer, Conv1d) for _, layer in source.named_layers())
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
    scores = probabilities(scores, gives_logits(source) if logits is None else logits)
    k, widths = min(whole_number(k, "k", 1), scores.shape[1]), [1] if images is None else [1, 1.2]
    figure, grid = _grid(len(scores), len(widths), 2.8, max(1.5, 0.28 * k), 1.0, width_ratios=widths)
    for index, (row, shares) in enumerate(zip(grid, scores, strict=True)):
        if images is not None:
            _draw_sample(row[0], images[index], takes_signals)
        best, axes = np.argsort(-shares, kind="stable")[:k], row[-1]
        bars = axes.barh(range(k), shares[best], color=_BLUE)
        axes.bar_label(bars, [f"{share:.1%}" for share in shares[best]], padding=3, size=8)
        axes.set_yticks(range(k), [f"{label if classes is None else classes[label]!s:.40}" for label in best], **_TEXT)
        axes.set(xlim=(0, 1.2), xticks=[], ylim=(k - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return _finished(figure, path)
