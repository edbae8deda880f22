"""The operators of detectors' tails, and GridSample, on more than ONNX's small cases."""

import numpy as np
import pytest
from onnx_models import Builder, assert_close, onnx, random, reference, run_node

from fastconv.onnx import load


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.sanitized
def test_grid_sample(mode, padding_mode, align_corners, instruction_set):
    torch = pytest.importorskip("torch")
    b = Builder(20)
    output = b.GridSample("x", "grid", mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    network = load(b.model(output, inputs=("x", "grid")))
    for size in [(7, 9), (1, 4), *[(3, 4, 5)] * (mode != "cubic")]:
        input, grid = random(2, 19, *size), 2 * random(2, *[13] * len(size), len(size), seed=1)
        how = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode), padding_mode, bool(align_corners)
        expected = torch.nn.functional.grid_sample(torch.tensor(input), torch.tensor(grid), *how).numpy()
        for source in (input, np.moveaxis(np.moveaxis(input, 1, -1).copy(), -1, 1)):
            assert_close(network(source, grid), [expected])


def test_grid_sample_far_outside():
    grid = np.float32([[[[np.inf, 0], [-1e30, 0], [0, np.nan]]]])
    assert not run_node("GridSample", random(1, 2, 3, 3), grid).any()


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize(
    ("most", "overlap", "score"), [(1000, 0.3, 0.0), (17, 0.0, -9.0), (5, 0.5, 9.0), (0, 0.5, 0.0)]
)
@pytest.mark.sanitized
def test_non_max_suppression(center_point_box, most, overlap, score, instruction_set):
    b = Builder()
    kept = b.NonMaxSuppression("boxes", "scores", [most], [overlap], [score], center_point_box=center_point_box)
    model = b.model(kept, inputs=("boxes", "scores"))
    corners, sides = 4 * random(2, 300, 2), 1 + np.abs(random(2, 300, 2, seed=1))
    boxes = np.concatenate([corners, sides if center_point_box else corners - sides], 2)
    scores = random(2, 3, 300, seed=2).round(1)
    np.testing.assert_array_equal(load(model)(boxes, scores), reference(model, boxes, scores)[0], strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u1", "u4"])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_breaks_ties_by_place(dtype, largest):
    input = (random(3, 200, 2) * 3).round()
    input = (np.abs(input) if dtype[0] == "u" else input).astype(dtype)
    b = Builder()
    outputs = b.TopK("x", [120], axis=1, largest=largest, outputs=2)
    values, places = load(b.model(*outputs, element=onnx.helper.np_dtype_to_tensor_dtype(input.dtype)))(input)
    expected = np.argsort(input.astype(float) * (-1 if largest else 1), 1, "stable")[:, :120]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(input, expected, 1))


@pytest.mark.parametrize("storage_order", [0, 1])
def test_unpooling_by_the_indices_of_a_max_pool(storage_order):
    b, window = Builder(), {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled, places = b.MaxPool(b.conv("x", 3, 5), outputs=2, storage_order=storage_order, **window)
    model, input = b.model(places, b.MaxUnpool(pooled, places, **window)), random(2, 3, 6, 8)
    assert_close(load(model)(input), reference(model, input))


@pytest.mark.parametrize(
    ("kind", "others"),
    [("GatherElements", []), ("GatherND", []), ("ScatterElements", [[[1.0]]]), ("ScatterND", [[[1.0]]])],
)
def test_an_index_out_of_range(kind, others):
    with pytest.raises(ValueError, match="index 5 is out of bounds"):
        run_node(kind, random(3, 1), [[5]], *others)
