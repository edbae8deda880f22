"""What the figures hold."""

import subprocess
import sys

import numpy as np
import pytest
from nn_cases import small_classifier, stripes

from fastconv import nn

pytest.importorskip("matplotlib")
from fastconv import plot

X, Y = stripes(8)


def pictures(figure):
    return [np.asarray(image.get_array()) for axes in figure.axes for image in axes.images]


def test_filters():
    model = small_classifier()
    np.testing.assert_array_equal(pictures(plot.filters(model)), model[0].weight.data[:, 0])
    assert [image.shape for image in pictures(plot.filters(nn.Conv2d(3, 20, 5), count=9))] == [(5, 5, 3)] * 9
    assert len(plot.filters(nn.Conv1d(2, 3, 5)).axes[2].lines[0].get_ydata()) == 5
    assert pictures(plot.filters(nn.Conv3d(2, 1, (3, 4, 5))))[0].shape == (4, 5)
    with pytest.raises(ValueError, match="no convolution named '6'; choose from: 0"):
        plot.filters(model, "6")


def test_feature_maps_of_a_model_and_of_arrays():
    model = small_classifier()
    maps = model.activations(X[:1])
    liveliest = maps["3"][0, maps["3"][0].std((1, 2)).argmax()]
    np.testing.assert_array_equal(pictures(plot.feature_maps(model, X, "3", count=2))[0], liveliest)
    assert [image.shape for image in pictures(plot.feature_maps(maps, count=1))] == [(8, 8)] * 3 + [(4, 4)]
    with pytest.raises(ValueError, match="at most 1024 panels"):
        plot.feature_maps({str(name): maps["3"] for name in range(200)})


def numbers(axes):
    return " ".join(text.get_text() for text in axes.texts)


def test_small_matrices_show_their_numbers():
    kernel, photo = [[1, -1e-17], [-0.25, np.nan]], np.arange(400, dtype=np.uint8).reshape(20, 20)
    assert numbers(plot.filters(kernel).axes[0]) == "1 0 -0.25 nan"
    assert numbers(plot.filters(np.reshape([1, 2, 4, 1], (1, 1, 2, 2)) / 16).axes[0]) == "0.062 0.125 0.25 0.062"
    small, tiny, large, signal = plot.matrices([[255, 7]], [2e-9, 0], photo, photo.reshape(-1), titles=["image"]).axes
    assert [numbers(axes) for axes in (small, tiny, large)] == ["255 7", "2.0e-09 0", ""]
    assert (small.get_title(), large.get_title()) == ("image", "20x20")
    np.testing.assert_array_equal(large.images[0].get_array(), photo)
    np.testing.assert_array_equal(signal.lines[0].get_ydata(), photo.reshape(-1))
    with pytest.raises(ValueError, match=r"got shapes \[\(1, 20, 20\)\]"):
        plot.matrices(photo[None])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_rows_name_their_layers_and_channels_keep_their_columns(is_frozen):
    model = small_classifier()
    model[1].weight = np.arange(8.0, 0, -1) ** 4
    rows = np.reshape(plot.feature_maps(model.freeze() if is_frozen else model, X, count=3).axes, (4, 3))
    labels = [row[0].get_ylabel() for row in rows]
    assert labels == ["0: Conv2d\n8x8x8", "1: BatchNorm2d\n8x8x8", "2: ReLU\n8x8x8", "3: MaxPool2d\n8x4x4"]
    assert len({tuple(axes.get_title() for axes in row) for row in rows}) == 1


def test_signals_are_curves():
    model, signals = nn.Sequential(nn.Conv1d(2, 2, 8), nn.Flatten()), X[:1, 0, :2]
    model.class_names = ["a", "b"]
    sample, bars = plot.predictions(model, signals).axes
    np.testing.assert_array_equal([line.get_ydata() for line in sample.lines], signals[0])
    assert {label.get_text() for label in bars.get_yticklabels()} == {"a", "b"}
    layer = nn.Conv1d(2, 3, 3)
    curves = [axes.lines[0].get_ydata() for axes in plot.feature_maps(layer, signals).axes]
    np.testing.assert_array_equal(curves, layer.predict(signals)[0])


NOTEBOOK = """
import base64, IPython
from fastconv import plot

shell = IPython.InteractiveShell.instance(user_ns={"plot": plot})
shell.kernel = object()

def shown(*lines):
    outputs = []
    shell.display_pub.publish = outputs.append
    assert shell.run_cell("; ".join(lines), store_history=True).success
    return sum(base64.b64decode(output["image/png"])[1:4] == b"PNG" for output in outputs)

assert shown("figure = plot.matrices([1])", "plot.matrices([2])") == 2
assert shown("figure") == 1
assert shown("figure = plot.matrices([1], path='saved.png')") == 0
assert shown("figure = plot.matrices([1])", "figure.suptitle('changed')", "figure") == 2
"""


def test_a_notebook_shows_each_figure_once(monkeypatch, tmp_path):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, check=True)


def test_history():
    history = nn.fit(
        small_classifier(),
        X,
        Y,
        epochs=3,
        batch_size=4,
        validation=(X, Y),
        metrics={"half": lambda *_: 0.5},
        progress=False,
    )
    loss, accuracy, half = plot.history(history).axes
    expected = [history.step_loss, history.loss, history.validation_loss]
    expected += [history.accuracy, history.validation_accuracy, [0.5] * 3, [0.5] * 3]
    assert [list(line.get_ydata()) for line in [*loss.lines, *accuracy.lines, *half.lines]] == expected
    assert loss.lines[0].get_xdata()[-1] == 3


@pytest.mark.parametrize("scores", [np.array([0.2, 0.7, 0.1]), np.log([[2, 7, 1]])])
def test_predictions(scores, tmp_path):
    path, photo = tmp_path / "top.png", np.zeros((9, 7, 3), np.uint8)
    figure = plot.predictions(scores, [photo], ["a", r"$\wrong$", "c"], k=2, path=path)
    assert [bar.get_width() for bar in figure.axes[1].patches] == pytest.approx([0.7, 0.2])
    assert [label.get_text() for label in figure.axes[1].get_yticklabels()] == [r"$\wrong$", "a"]
    assert path.read_bytes().startswith(b"\x89PNG")


def test_predictions_of_a_model():
    model = small_classifier()
    figure = plot.predictions(model, X[:2])
    assert [int(axes.get_yticklabels()[0].get_text()) for axes in figure.axes[1::2]] == [
        *model.predict(X[:2]).argmax(1)
    ]


def test_a_frozen_model_and_layers_by_number():
    model = small_classifier()
    expected = pictures(plot.feature_maps(model, X, "0"))
    np.testing.assert_allclose(pictures(plot.feature_maps(model.freeze(), X, 0)), expected, atol=1e-5)
    frozen, plain = (plot.predictions(source, X[:1]).axes[1].patches for source in (model.freeze(), model))
    assert [bar.get_width() for bar in frozen] == pytest.approx([bar.get_width() for bar in plain], abs=1e-5)
    with pytest.raises(TypeError, match="what fit returns"):
        plot.history(model)


def test_a_single_logit_and_independent_classes():
    def shares(*arguments):
        return [bar.get_width() for bar in plot.predictions(*arguments).axes[-1].patches]

    assert shares([-5]) == shares([[-5.0]]) == pytest.approx([0.00669], rel=1e-3)
    assert shares([0.25]) == [0.25]
    for outputs, ending in [(1, []), (1, [nn.Sigmoid()]), (3, [nn.Sigmoid()])]:
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, outputs), *ending)
        model[1].weight, model[1].bias = np.zeros((outputs, 64)), np.full(outputs, 0.5)
        assert shares(model, X[:1]) == pytest.approx([0.62246] * outputs, rel=1e-4)
