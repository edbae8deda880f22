"""What the figures hold."""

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
    assert len(plot.filters(nn.Conv1d(2, 3, 5)).axes[2].lines) == 1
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


def test_history():
    history = nn.fit(small_classifier(), X, Y, epochs=3, batch_size=4, validation=(X, Y), progress=False)
    loss, accuracy = plot.history(history).axes
    expected = [history.step_loss, history.loss, history.validation_loss, history.validation_accuracy]
    assert [list(line.get_ydata()) for line in [*loss.lines, *accuracy.lines]] == expected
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
