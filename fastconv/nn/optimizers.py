"""Optimisers, with PyTorch's formulas, and learning-rate schedules."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.arrays import empty
from fastconv._core.geometry import whole_number
from fastconv._ops import layer_kernels
from fastconv.nn._arguments import number
from fastconv.nn._context import interrupts_deferred
from fastconv.nn._running import checked_gradient
from fastconv.nn.parameter import Parameter

#: A number, or a function from the number of steps taken so far to a number.
LearningRate = float | Callable[[int], float]


@dataclasses.dataclass(frozen=True)
class CosineDecay:
    """A schedule that rises to `lr` in `warmup` steps, falls along half a cosine to `final` at `steps`, and stays.

    Examples
    --------
    >>> from fastconv import nn
    >>> schedule = nn.CosineDecay(0.1, steps=100)
    >>> schedule(0), schedule(50), schedule(100)
    (0.1, 0.05, 0.0)
    """

    lr: float
    steps: int
    warmup: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        warmup = whole_number(self.warmup, "warmup", 0)
        vars(self).update(lr=number(self.lr, "lr", 0), final=number(self.final, "final", 0))
        vars(self).update(warmup=warmup, steps=whole_number(self.steps, "steps", warmup + 1))

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        progress = min((step - self.warmup) / (self.steps - self.warmup), 1)
        return self.final + (self.lr - self.final) * (1 + math.cos(math.pi * progress)) / 2


class Rule(NamedTuple):
    """One step's numbers for _native/ops/updates.pxi. With ``g = gradient + penalty * value``:

    ``first = first * first_decay + g * first_gain``, and `second` likewise from ``g * g``. An `adaptive` rule then sets
    ``value = value * shrink - rate * first / (sqrt(second) + epsilon)``, and another ``value -= rate * first``.
    """

    rate: float
    penalty: float
    first_decay: float
    first_gain: float = 1
    second_decay: float = 0
    second_gain: float = 0
    epsilon: float = 0
    shrink: float = 1
    adaptive: bool = False
    nesterov: bool = False


def _checked_betas(betas: Iterable[float]) -> tuple[float, ...]:
    checked = tuple(number(beta, "betas", 0, 1) for beta in betas)
    if len(checked) != 2 or 1 in checked:
        raise ValueError(f"betas must be two numbers below 1, got {betas}")
    return checked


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "lr": lambda lr: lr if callable(lr) else number(lr, "lr", 0),
    "momentum": lambda momentum: number(momentum, "momentum", 0, 1),
    "weight_decay": lambda decay: number(decay, "weight_decay", 0),
    "nesterov": bool,
    "betas": _checked_betas,
    "eps": lambda eps: number(eps, "eps", 1e-30),
}


class Optimizer:
    """What the optimisers share.

    Attributes
    ----------
    lr : float or callable
        It and the constructor's other settings may be changed between steps.
    steps : int
        How many steps have been taken.
    """

    def __init__(self, params: Iterable[Parameter], lr: LearningRate, weight_decay: float) -> None:
        params = list(params)
        if not params or not all(isinstance(parameter, Parameter) for parameter in params):
            raise ValueError("params must hold at least one Parameter and nothing else; pass model.parameters()")
        self.params = list(dict.fromkeys(params))
        if len({parameter.data.dtype for parameter in self.params}) > 1:
            raise TypeError("params mixes float32 and float64; model.astype gives a model of one dtype")
        self.lr, self.weight_decay, self.steps = lr, weight_decay, 0
        # Each parameter's moments, flat, and how often it has been updated: less than `steps` if it was frozen.
        self._moments: list[list[np.ndarray]] = [[] for _ in self.params]
        self._updates = [0] * len(self.params)
        self._checked_since: object = None  # as of which change to any model a training step found `params` current

    def __setattr__(self, name: str, value: object) -> None:
        if type(self).__module__ == __name__ and name not in vars(self) and name[0] != "_":
            settings = [*inspect.signature(type(self)).parameters, "steps"]
            if name not in settings:
                raise AttributeError(f"{type(self).__name__} has no setting {name}; it has {', '.join(settings[1:])}")
        super().__setattr__(name, _CHECKS[name](value) if name in _CHECKS else value)

    def _rule(self, lr: float, update: int) -> Rule:
        raise NotImplementedError

    def _moment_count(self) -> int:
        raise NotImplementedError

    def zero_grad(self) -> None:
        """Forget the gradients. `step` does this too."""
        for parameter in self.params:
            parameter.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient, and forget the gradients.

        Raises FloatingPointError, and changes nothing, if a gradient is not finite. Ctrl-C waits for the step's end.
        """
        with interrupts_deferred():
            self._step()

    def _arrays(self, index: int) -> tuple[np.ndarray | None, ...]:
        parameter, moments, count = self.params[index], self._moments[index], self._moment_count()
        values = parameter.data.reshape(-1)
        gradient = np.require(checked_gradient(parameter.grad, parameter.shape), values.dtype, ["C", "A"])
        while len(moments) < count:
            moments.append(empty(values.shape, values.dtype))
            moments[-1].fill(0)
        return (values, gradient.reshape(-1), *moments[:count], *[None] * (2 - count))

    def _step(self) -> None:
        lr = number(self.lr(self.steps) if callable(self.lr) else self.lr, "lr", 0)
        chosen = [index for index, each in enumerate(self.params) if each.grad is not None and each.requires_grad]
        if not chosen:
            raise RuntimeError("no parameter of this optimiser has a gradient; is it the optimiser of another model?")
        groups: dict[int, list[Any]] = {}
        for index in chosen:
            groups.setdefault(self._updates[index] + 1, []).append(self._arrays(index))
        dtype = self.params[0].data.dtype
        threads = runtime.threads_for(sum(self.params[index].data.size for index in chosen))
        # The kernel checks the gradients of one group before it updates any.
        is_finite = len(groups) == 1 or all(np.isfinite(arrays[1]).all() for each in groups.values() for arrays in each)
        for update, group in groups.items():
            rule = {**self._rule(lr, update)._asdict(), "negligible": np.finfo(dtype).tiny}
            if not (is_finite and layer_kernels(dtype).update(group, rule, threads)):
                raise FloatingPointError(f"a gradient is not finite at step {self.steps}, so the step was not taken")
        for index in chosen:
            self._updates[index] += 1
        self.steps += 1
        self.zero_grad()


class SGD(Optimizer):
    """Stochastic gradient descent.

    Parameters
    ----------
    params : iterable of Parameter
    lr : float or callable
        The learning rate, or a function from the number of steps taken so far to it.
    momentum : float
    weight_decay : float
        This times each weight is added to its gradient.
    nesterov : bool
    """

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr, weight_decay)
        self.momentum, self.nesterov = momentum, nesterov

    def _moment_count(self) -> int:
        return int(self.momentum > 0)

    def _rule(self, lr: float, update: int) -> Rule:
        return Rule(lr, self.weight_decay, self.momentum, nesterov=self.nesterov)


class Adam(Optimizer):
    """Adam: steps scaled by running means of the gradient and of its square, which decay by `betas`.

    `params`, `lr` and `weight_decay` are as in `SGD`.
    """

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, weight_decay)
        self.betas, self.eps = betas, eps

    def _moment_count(self) -> int:
        return 2

    def _rule(self, lr: float, update: int) -> Rule:
        first, second = self.betas
        root = math.sqrt(1 - second**update)
        rate = lr * root / (1 - first**update)
        return Rule(rate, self.weight_decay, first, 1 - first, second, 1 - second, self.eps * root, adaptive=True)


class AdamW(Adam):
    """`Adam` whose weight decay shrinks the weights directly, by ``lr * weight_decay`` a step."""

    def __init__(
        self,
        params: Iterable[Parameter],
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _rule(self, lr: float, update: int) -> Rule:
        return super()._rule(lr, update)._replace(penalty=0, shrink=1 - lr * self.weight_decay)
