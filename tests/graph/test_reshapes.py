"""Runs of reshapes and transposes, as exporters write them around attention."""

import numpy as np
import pytest
from onnx_models import Builder, assert_close, random, reference

from fastconv.onnx import load


def test_patches_are_folded_in_one_copy_each_way_and_residuals_are_fused():
    b, input = Builder(), random(1, 3, 16, 16)
    patches = b.Transpose(b.Reshape(b.conv("x", 3, 24), [24 * 8, 2, 8, 2]), perm=[0, 2, 1, 3])
    tokens = b.Reshape(b.Transpose(b.Reshape(patches, [1, 24, 64, 4]), perm=[0, 3, 2, 1]), [4, 64, 24])
    tokens = b.Add(tokens, b.MatMul(b.LayerNormalization(tokens, b.normal(24)), b.normal(24, 24)))
    patches = b.Reshape(b.Transpose(b.Reshape(tokens, [1, 4, 64, 24]), perm=[0, 3, 2, 1]), [24 * 8, 8, 2, 2])
    model = b.model(b.conv(b.Reshape(b.Transpose(patches, perm=[0, 2, 1, 3]), [1, 24, 16, 16]), 24, 5))
    network = load(model)
    assert_close(network(input), reference(model, input))
    operations = [timing.operation for timing in network.profile(input, repeats=1)]
    assert operations == ["convolution", "reshape", "normalize", "matrix product", "reshape", "convolution"]


@pytest.mark.parametrize("factors", [(2, 2, 2, 2, 2, 2, 2, 2, 2), (2, 3, 8, 5, 9), (1, 1, 16, 8)])
def test_random_runs(factors):
    generator = np.random.default_rng(0)

    def any_shape():
        axes = generator.integers(generator.integers(1, 5), size=len(factors))
        return [int(np.prod(np.array(factors)[axes == axis])) for axis in range(axes.max() + 1)]

    for _ in range(60):
        b, input = Builder(), np.asfortranarray(random(*any_shape()))
        names, expected = ["x"], [input]
        for choice in generator.integers(7, size=7):
            name, array = names[-1], expected[-1]
            if choice < 3:
                order = generator.permutation(array.ndim).tolist()
                name, array = b.Transpose(name, perm=order), array.transpose(order)
            elif choice < 6:
                shape = any_shape()
                name, array = b.Reshape(name, shape), array.reshape(shape)
            else:
                name, array = b.Slice(name, [-1], [-9999], [0], [-1]), array[::-1]
            names, expected = [*names, name], [*expected, array]
        assert_close(load(b.model(names[3], names[-1]))(input), [expected[3], expected[-1]], 0)
