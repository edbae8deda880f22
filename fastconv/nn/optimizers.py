"""Optimisers, with PyTorch's formulas, and learning-rate schedules."""

import collections
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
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
#: Parameters, or groups of them: dicts with "params" and the settings that differ from the optimiser's.
Parameters = Iterable[Parameter] | Iterable[Mapping[str, Any]]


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


class Group(collections.ChainMap[str, Any]):
    """Some parameters with their own settings. The others follow the optimiser's."""

    def __setitem__(self, name: str, value: object) -> None:
        if name not in self.maps[1]:
            raise ValueError(f"a parameter group has no setting {name!r}; it has {', '.join(self.maps[1])}")
        super().__setitem__(name, _CHECKS[name](value))


def _grouped(params: Parameters) -> list[dict[str, Any]]:
    given: list[Any] = list(params)
    are_groups = given and all(isinstance(each, Mapping) for each in given)
    groups: list[dict[str, Any]] = [dict(each) for each in given] if are_groups else [{"params": given}]
    for group in groups:
        members: Any = group.get("params", [None])
        members = [members] if isinstance(members, Parameter) else list(members)
        if not all(isinstance(member, Parameter) for member in members):
            raise ValueError(
                "params must hold nothing but Parameters; pass model.parameters(), or groups such as "
                '[{"params": model.fc.parameters(), "lr": 0.1}, ...]'
            )
        group["params"] = tuple(dict.fromkeys(members))
    return groups


def _clipping_factor(gradients: list[np.ndarray], clip_norm: float) -> float:
    # Not `dot`, whose bits depend on the number of BLAS's threads.
    norm = math.sqrt(sum(np.einsum("i,i", each, each, dtype=np.float64) for each in gradients))
    return clip_norm / (norm + 1e-6)


class Optimizer:
    """What the optimisers share.

    Attributes
    ----------
    lr : float or callable
        It and the constructor's other settings may be changed between steps.
    param_groups : tuple of dicts
        Each has its "params" and the settings. One that a group sets for itself overrides the optimiser's.
    steps : int
        How many steps have been taken.
    """

    def __init__(self, params: Parameters, lr: LearningRate, weight_decay: float, **settings: object) -> None:
        groups = _grouped(params)
        self.params: list[Parameter] = [parameter for group in groups for parameter in group["params"]]
        if not self.params:
            raise ValueError("params must hold at least one Parameter; pass model.parameters()")
        if len(set(self.params)) < len(self.params):
            raise ValueError("a parameter may be in only one group")
        if len({parameter.data.dtype for parameter in self.params}) > 1:
            raise TypeError("params mixes float32 and float64; model.astype gives a model of one dtype")
        self._defaults: dict[str, Any] = {}
        self.lr, self.weight_decay, self.steps = lr, weight_decay, 0
        for name, value in settings.items():
            setattr(self, name, value)
        self._groups = tuple(Group({"params": group.pop("params")}, self._defaults) for group in groups)
        for group, own in zip(self._groups, groups, strict=True):
            group.update(own)
        # Each parameter's moments, flat, and how often it has been updated: less than `steps` if it was frozen.
        self._moments: list[list[np.ndarray]] = [[] for _ in self.params]
        self._updates = [0] * len(self.params)
        self._checked_since: object = None  # as of which change to any model a training step found `params` current

    def __setattr__(self, name: str, value: object) -> None:
        if type(self).__module__ == __name__ and name not in vars(self) and name[0] != "_":
            settings = [*inspect.signature(type(self)).parameters, "steps"]
            if name not in settings:
                raise AttributeError(f"{type(self).__name__} has no setting {name}; it has {', '.join(settings[1:])}")
        if name in _CHECKS:
            value = self._defaults[name] = _CHECKS[name](value)
        super().__setattr__(name, value)

    @property
    def param_groups(self) -> tuple[Group, ...]:
        return self._groups

    def _rule(self, group: Group, lr: float, update: int) -> Rule:
        raise NotImplementedError

    def _moment_count(self, group: Group) -> int:
        raise NotImplementedError

    def zero_grad(self) -> None:
        """Forget the gradients. `step` does this too."""
        for parameter in self.params:
            parameter.grad = None

    def step(self, clip_norm: float | None = None) -> None:
        """Update each parameter that has a gradient, and forget the gradients.

        If the 2-norm of all the gradients together is above `clip_norm`, they are first scaled down to it.
        Raises FloatingPointError, and changes nothing, if a gradient is not finite. Ctrl-C waits for the step's end.
        """
        clip_norm = None if clip_norm is None else number(clip_norm, "clip_norm", 1e-30)
        with interrupts_deferred():
            self._step(clip_norm)

    def _arrays(self, index: int, count: int) -> list[Any]:
        """A parameter's values, gradient and two moments, of which `count` exist."""
        parameter, moments = self.params[index], self._moments[index]
        values = parameter.data.reshape(-1)
        gradient = checked_gradient(parameter.grad, parameter.shape)
        if gradient.dtype != values.dtype or not gradient.flags.carray:
            gradient = gradient.astype(values.dtype, "C")
        while len(moments) < count:
            moments.append(empty(values.shape, values.dtype))
            moments[-1].fill(0)
        return [values, gradient.reshape(-1), *moments[:count], *[None] * (2 - count)]

    def _work(self) -> list[tuple[Rule, dict[int, list[Any]]]]:
        """Each rule of this step, with the arrays of the parameters that follow it, by their indices."""
        work, start = [], 0
        for group in self._groups:
            lr, count = group["lr"], self._moment_count(group)
            lr = number(lr(self.steps) if callable(lr) else lr, "lr", 0)
            by_update: dict[int, dict[int, list[Any]]] = collections.defaultdict(dict)
            for index, parameter in enumerate(group["params"], start):
                if parameter.grad is not None and parameter.requires_grad:
                    by_update[self._updates[index] + 1][index] = self._arrays(index, count)
            work += [(self._rule(group, lr, update), arrays) for update, arrays in by_update.items()]
            start += len(group["params"])
        return work

    def _step(self, clip_norm: float | None) -> None:
        work = self._work()
        if not work:
            raise RuntimeError("no parameter of this optimiser has a gradient; is it the optimiser of another model?")
        if len(work) > 1:
            work.sort(key=lambda each: -sum(arrays[0].size for arrays in each[1].values()))
        chosen = [arrays for _, each in work for arrays in each.values()]
        factor = 1 if clip_norm is None else _clipping_factor([arrays[1] for arrays in chosen], clip_norm)
        for arrays in chosen if 0 < factor < 1 else ():
            arrays[1] = arrays[1] * factor
        # The kernel checks the gradients of one rule before it updates any. That of the most values goes first.
        is_finite = factor > 0 and all(np.isfinite(arrays[1]).all() for arrays in chosen[len(work[0][1]) :])
        dtype, threads = chosen[0][0].dtype, runtime.threads_for(sum(arrays[0].size for arrays in chosen))
        for rule, each in work:
            numbers = {**rule._asdict(), "negligible": np.finfo(dtype).tiny}
            if not (is_finite and layer_kernels(dtype).update(list(map(tuple, each.values())), numbers, threads)):
                raise FloatingPointError(f"a gradient is not finite at step {self.steps}, so the step was not taken")
            for index in each:
                self._updates[index] += 1
        self.steps += 1
        self.zero_grad()


class SGD(Optimizer):
    """Stochastic gradient descent.

    Parameters
    ----------
    params : iterable of Parameter, or of dicts
        A dict is a group, with its "params" and the settings that differ for them.
    lr : float or callable
        The learning rate, or a function from the number of steps taken so far to it.
    momentum : float
    weight_decay : float
        This times each weight is added to its gradient.
    nesterov : bool
    """

    momentum: float
    nesterov: bool

    def __init__(
        self,
        params: Parameters,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr, weight_decay, momentum=momentum, nesterov=nesterov)

    def _moment_count(self, group: Group) -> int:
        return int(group["momentum"] > 0)

    def _rule(self, group: Group, lr: float, update: int) -> Rule:
        return Rule(lr, group["weight_decay"], group["momentum"], nesterov=group["nesterov"])


class Adam(Optimizer):
    """Adam: steps scaled by running means of the gradient and of its square, which decay by `betas`.

    `params`, `lr` and `weight_decay` are as in `SGD`.
    """

    betas: tuple[float, float]
    eps: float

    def __init__(
        self,
        params: Parameters,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, weight_decay, betas=betas, eps=eps)

    def _moment_count(self, group: Group) -> int:
        return 2

    def _rule(self, group: Group, lr: float, update: int) -> Rule:
        first, second = group["betas"]
        root = math.sqrt(1 - second**update)
        rate = lr * root / (1 - first**update)
        epsilon = group["eps"] * root
        return Rule(rate, group["weight_decay"], first, 1 - first, second, 1 - second, epsilon, adaptive=True)


class AdamW(Adam):
    """`Adam` whose weight decay shrinks the weights directly, by ``lr * weight_decay`` a step."""

    def __init__(
        self,
        params: Parameters,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _rule(self, group: Group, lr: float, update: int) -> Rule:
        return super()._rule(group, lr, update)._replace(penalty=0, shrink=1 - lr * group["weight_decay"])
