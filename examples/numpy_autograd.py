"""Give the `autograd` package a differentiable conv2d and max_pool2d, and use them to recover a hidden filter."""

import autograd.numpy as np
from autograd import value_and_grad
from autograd.extend import defvjp, primitive

import fastconv as fc

conv2d, max_pool2d = primitive(fc.conv2d), primitive(fc.max_pool2d)


def conv2d_rule(name):
    def rule(output, input, weight, bias=None, *window, **options):
        return lambda grad: getattr(fc.conv2d_backward(grad, input, weight, *window, **options, needs=[name]), name)

    return rule


def max_pool2d_rule(output, input, *window, **options):
    return lambda grad: fc.max_pool2d_backward(grad, input, *window, **options)


defvjp(conv2d, *map(conv2d_rule, ("input", "weight", "bias")))
defvjp(max_pool2d, max_pool2d_rule)

if __name__ == "__main__":
    random = np.random.default_rng(0)
    images, hidden = random.standard_normal((8, 1, 16, 16)), random.standard_normal((1, 1, 3, 3))
    target, weight = max_pool2d(conv2d(images, hidden), 2), np.zeros_like(hidden)
    for _ in range(200):
        loss, gradient = value_and_grad(lambda w: np.mean((max_pool2d(conv2d(images, w), 2) - target) ** 2))(weight)
        weight -= 0.1 * gradient
    print(f"loss {loss:.1e}, largest error in the filter {np.abs(weight - hidden).max():.1e}")
