"""The gradient of a user's `forward` that has no `backward`.

The input, the parameters and the outputs of layers are wrapped, and what is done to them is recorded on a tape. An
operation without a rule here still runs, on the plain values. If its result can have reached the output, the backward
step raises an error: it never gives a wrong gradient.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastconv._core.arrays import as_array
from fastconv.nn._context import context, setting
from fastconv.nn._passes import long_sum

#: For each operand, its gradient from that of the result, the result and the operands.
_RULES: dict[np.ufunc, Sequence[Callable[..., Any]]] = {
    np.positive: [lambda g, y, a: g],
    np.negative: [lambda g, y, a: -g],
    np.absolute: [lambda g, y, a: g * np.sign(a)],
    np.square: [lambda g, y, a: 2 * g * a],
    np.sqrt: [lambda g, y, a: g / (2 * y)],
    np.exp: [lambda g, y, a: g * y],
    np.log: [lambda g, y, a: g / a],
    np.tanh: [lambda g, y, a: g * (1 - y * y)],
    np.add: [lambda g, y, a, b: g, lambda g, y, a, b: g],
    np.subtract: [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    np.multiply: [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    np.divide: [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b],
    np.power: [lambda g, y, a, b: g * b * a ** (b - (b != 0)), lambda g, y, a, b: g * y * np.log(a + (a == 0))],
    # At a tie a constant wins, which makes `np.maximum(x, 0)` a ReLU.
    np.maximum: [lambda g, y, a, b: g * (a > b), lambda g, y, a, b: g * (b > a)],
    np.minimum: [lambda g, y, a, b: g * (a < b), lambda g, y, a, b: g * (b < a)],
}


def plain(value: object) -> Any:
    """The values of an operand that the running tape follows itself, or that is a constant to it."""
    if not isinstance(value, Traced):
        return value
    return value._values if value._tape is context.tape else value._lend("an array outside its own call")


def _summed_to(gradient: object, shape: tuple[int, ...]) -> np.ndarray:
    """Undo broadcasting."""
    gradient = np.asarray(gradient)
    for axis, length in enumerate((1,) * (gradient.ndim - len(shape)) + shape):
        if length != gradient.shape[axis]:
            gradient = long_sum(gradient, axis)
    return gradient.reshape(shape)


class Tape:
    """What one call of a `forward` did."""

    def __init__(self) -> None:
        self.steps: list[tuple[list[Traced], Sequence[Any], Callable[..., Sequence[Any]]]] = []
        self.lent: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # arrays that unknown code has seen, and copies
        self.unknown: str | None = None  # the first operation without a rule
        self.fault: str | None = None  # why no gradient can be given
        self.is_open = True

    def follows(self, value: object) -> bool:
        return isinstance(value, Traced) and value._tape is self

    def record(self, results: Sequence[Any], operands: Sequence[Any], backward: Callable[..., Any]) -> list["Traced"]:
        """`backward` takes the results' gradients, and returns those of the operands that are followed."""
        if not all(map(self.follows, operands)):  # A constant may have come from an operation without a rule.
            self.fault = self.fault or self.unknown
        traced = [Traced(result, self) for result in results]
        self.steps.append((traced, operands, backward))
        return traced

    def parameter(self, parameter: Any) -> "Traced":
        return self.record([parameter._data], [], lambda gradient: parameter.accumulate(gradient) or [])[0]

    def gradient(self, outputs: Sequence[Any], gradients: Sequence[Any], source: Any) -> Any:
        totals: dict[int, Any] = {}

        def add(values: Sequence[Any], terms: Sequence[Any]) -> None:
            for value, term in zip(filter(self.follows, values), terms, strict=True):
                totals[id(value)] = totals[id(value)] + term if id(value) in totals else term

        add(outputs, [gradient for output, gradient in zip(outputs, gradients, strict=True) if self.follows(output)])
        while self.steps:
            results, operands, backward = self.steps.pop()
            found = [totals.pop(id(result), None) for result in results]
            if any(each is not None for each in found):
                pairs = zip(found, results, strict=True)
                with np.errstate(all="ignore"):
                    add(operands, backward(*(np.zeros(part.shape) if each is None else each for each, part in pairs)))
        return totals[id(source)] if id(source) in totals else np.zeros(source.shape, source.dtype)


def _delegated(name: str, convert: Callable[[Any], Any]) -> Any:
    return lambda self: convert(self._lend(name))


class Traced(NDArrayOperatorsMixin):
    """Stands for an array. It is no subclass of one, because `np.asarray` would strip that unnoticed."""

    def __init__(self, values: Any, tape: Tape) -> None:
        self._values, self._tape = values, tape

    def _lend(self, operation: str, writes: bool = False) -> Any:
        """The plain values, for an operation without a rule."""
        tape = self._tape
        if tape is not context.tape and context.tape is not None and tape.steps:
            context.tape.fault = context.tape.fault or "an array that another call of forward made"
        if tape.is_open:
            tape.unknown = tape.unknown or operation
            if writes:
                tape.fault = tape.fault or operation
            elif id(self._values) not in tape.lent:
                tape.lent[id(self._values)] = self._values, np.array(self._values)
        return self._values

    def _derived(self, result: object, backward: Callable[[Any], Any]) -> Any:
        if self._tape is not context.tape:
            plain(self)
            return result
        return self._tape.record([result], [self], lambda gradient: [backward(gradient)])[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        tape, values, name = context.tape, [plain(operand) for operand in operands], f"np.{ufunc.__name__}"
        if "out" in options or method == "at":
            for each in (*operands, *options.get("out", ())):
                if isinstance(each, Traced):
                    each._lend(f"{name} in place", writes=True)
            options.update({"out": tuple(map(plain, options["out"]))} if "out" in options else {})
        result = getattr(ufunc, method)(*values, **options)
        if tape is None or not any(map(tape.follows, operands)) or np.asarray(result).dtype == bool:
            return result
        if method != "__call__" or options or ufunc not in _RULES or result.dtype.kind != "f":
            tape.unknown = tape.unknown or name
            return result
        # A constant array may be changed later.
        values = [np.array(each) if isinstance(each, np.ndarray | list | tuple) else plain(each) for each in operands]
        rules = [(rule, each.shape) for rule, each in zip(_RULES[ufunc], operands, strict=True) if tape.follows(each)]

        def backward(gradient: object) -> list[np.ndarray]:
            terms = [rule(gradient, result, *values) for rule, _ in rules]
            if ufunc in (np.maximum, np.minimum) and len(terms) == 2:
                terms = [term + gradient * (values[0] == values[1]) / 2 for term in terms]
            return [_summed_to(term, shape) for term, (_, shape) in zip(terms, rules, strict=True)]

        return tape.record([result], operands, backward)[0]

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        if order != "C":
            return self._lend("reshape in another order").reshape(*shape, order=order)
        return self._derived(self._values.reshape(*shape), lambda gradient: np.reshape(gradient, self.shape))

    def copy(self, *order: Any, **options: Any) -> Any:
        return self._derived(self._values.copy(*order, **options), lambda gradient: gradient)

    def __getitem__(self, index: Any) -> Any:
        def backward(gradient: Any) -> np.ndarray:
            result = np.zeros(self.shape)
            np.add.at(result, index, gradient)
            return result.astype(np.result_type(gradient, np.float32))

        return self._derived(self._values[index], backward)

    def __setitem__(self, index: object, value: object) -> None:
        self._lend("an assignment in place", writes=True)[index] = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._lend("a function that takes plain arrays"), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._values, name):
            raise AttributeError(name)
        is_layout = name in ("shape", "ndim", "size", "dtype", "strides", "itemsize", "nbytes")
        return getattr(self._values if is_layout else self._lend(f".{name}"), name)

    __float__, __int__, __iter__ = _delegated("float", float), _delegated("int", int), _delegated("iteration", iter)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, value: Any) -> bool:
        return plain(value) in self._values

    def __bool__(self) -> bool:
        return bool(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    def __format__(self, style: str) -> str:
        return format(self._values, style)

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ((self._lend("a copy"),), 0)


def derive(forward: Callable[[Any], Any], x: np.ndarray, needed: bool, owner: str) -> tuple[Any, Callable[[Any], Any]]:
    """Run a `forward`, and return its output and its backward step."""
    tape = Tape()
    source = Traced(x, tape) if needed else x
    with setting(tape=tape):
        output = forward(source)
        outputs = output if isinstance(output, tuple) else (output,)
        arrays = tuple(as_array(plain(part), "its output") for part in outputs)
    tape.is_open = False
    if not all(map(tape.follows, outputs)):
        tape.fault = tape.fault or tape.unknown
    if not all(np.array_equal(*pair, equal_nan=True) for pair in tape.lent.values()):
        tape.fault = tape.fault or "a change in place"
    tape.lent.clear()

    def backward(gradient: Any) -> Any:
        if tape.fault:
            raise NotImplementedError(
                f"the gradient of {owner}.forward cannot be derived, because it uses {tape.fault}; "
                f"define {owner}.backward(self, gradient), which returns the gradient of the input"
            )
        return tape.gradient(outputs, gradient if isinstance(output, tuple) else (gradient,), source)

    return arrays if isinstance(output, tuple) else arrays[0], backward
