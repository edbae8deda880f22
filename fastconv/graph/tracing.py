"""Record what a Python function does to `Symbol`s, as nodes of operators.

A function that trains is traced at every call, so it may count, draw random numbers and read settings as it likes. Its
nodes only name a plan that was made before. They run when values are needed: at the end, or wherever untraced code asks
for them. Each such part is one `Pass`, and the backward pass takes the parts in reverse.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.arrays import FLOAT32, as_array, check_real
from fastconv._core.geometry import Shape
from fastconv._ops.elementwise import Instruction, bind_pass
from fastconv.graph import operators
from fastconv.graph.differentiation import PassCache, Problem
from fastconv.graph.elementwise import is_float
from fastconv.graph.operators import Operator
from fastconv.graph.structure import Graph, Input, Node
from fastconv.graph.symbols import Symbol, current
from fastconv.graph.tensors import Tensor

#: From the gradients of a part's outputs to those of its inputs. None is zero.
Reverse = Callable[[list[Any]], Sequence[Any]]


class UntraceableError(ValueError):
    """A function needs the values of an array that has none."""


class Record(NamedTuple):
    """A node, by the numbers of its values."""

    operator: Operator
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    attributes: tuple[tuple[str, Any], ...]

    def node(self, name: str = "") -> Node:
        inputs, outputs = (["" if each is None else str(each) for each in part] for part in (self.inputs, self.outputs))
        return Node(name or outputs[0], self.operator.name, self.operator, inputs, outputs, dict(self.attributes))


class _Source(NamedTuple):
    values: np.ndarray
    is_parameter: bool
    target: int | None  #: the number of the symbol that takes its gradient


@functools.lru_cache(maxsize=4096)
@np.errstate(all="ignore")
def _results(
    operator: Operator, forms: tuple[Any, ...], attributes: tuple[Any, ...]
) -> list[tuple[Shape, np.dtype, bool]]:
    """The shape and the dtype of each output, and whether it has a gradient."""
    results = operator.lower(*(form and Tensor.dense(*form) for form in forms), **dict(attributes))
    first, *others = results if isinstance(results, tuple) else [results]
    is_smooth = operator.gradient is not None and is_float(first.dtype)
    return [(first.shape, first.dtype, is_smooth), *((other.shape, other.dtype, False) for other in others)]


def summed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sum of two gradients of one shape, as a new array."""
    if first.dtype != second.dtype or not (is_float(first.dtype) and first.size and first.flags.aligned):
        return np.asarray(first + second)
    total = np.empty_like(first)
    bind_pass(total, [first, np.require(second, None, "A")], [Instruction("add", (0, 1))])()
    return total


class Recording:
    """One call of a function. Without a `cache` of plans, its inputs have no values and nothing runs."""

    def __init__(self, cache: PassCache | None, precision: str = "full", knows_dtypes: bool = True) -> None:
        self._cache, self._precision, self._numbers = cache, precision, itertools.count()
        self.has_values = cache is not None
        #: If not, floats stand for all inputs, and so may be indices.
        self.knows_dtypes = knows_dtypes
        # Of the part that has not run yet:
        self._records: list[Record] = []
        self._sources: dict[int, _Source] = {}
        self._pending: dict[int, weakref.ref[Symbol]] = {}
        self._waiting: list[tuple[Symbol, Callable[[np.ndarray], None]]] = []
        self._parts: list[tuple[list[int], list[int], Reverse]] = []
        self._lent: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # arrays that untraced code has seen, and copies
        self._untraced: str | None = None  # the first such operation in the running `scope`
        self._depth, self._is_open = 0, True
        #: Why no gradient can be given, and what the running `scope` was then.
        self.fault: tuple[str, str] | None = None
        self._scope = ""
        #: An input that is not of floats was used as it is, so its gradient would be incomplete.
        self.used_integers = False
        #: Sees each operator with its inputs, its outputs and its attributes.
        self.observer: Callable[[Operator, Sequence[Any], Sequence[Symbol], dict[str, Any]], None] | None = None

    def placeholder(self, shape: Shape, dtype: np.dtype, is_followed: bool = False) -> Symbol:
        return Symbol(
            self, next(self._numbers), shape, dtype if dtype.isnative else dtype.newbyteorder("="), is_followed
        )

    def input(self, values: np.ndarray, is_followed: bool = False, is_parameter: bool = False) -> Symbol:
        """The values are read when their part runs, and those of a parameter by its backward pass too."""
        symbol = self.placeholder(values.shape, values.dtype, is_followed)
        symbol._values, symbol._is_parameter = values, is_parameter
        symbol._is_data = not (is_followed or is_parameter)
        return symbol

    def operand(self, value: Any, dtype: np.dtype | None = None, is_smooth: bool = True) -> Symbol:
        """A symbol for something that a user's code passes. If it `is_smooth`, the result varies with it."""
        if not (isinstance(value, Symbol) and value._recording is self):
            array = as_array(value, "an operand")
            check_real(array.dtype, "an operand")
            value = self.input(np.array(array, dtype))
            if is_smooth:
                self.note_constant()
        return value if dtype is None or value.dtype == dtype else operators.cast(value, dtype=dtype)

    def _number_to_read(self, symbol: Symbol) -> int:
        number, target = symbol._number, symbol._number if symbol._is_followed else None
        if symbol._values is None:
            return number
        if symbol._is_lent or (symbol._base and symbol._owner._is_lent):  # and so may yet change
            number = next(self._numbers)
            if target is None:
                self.note_constant()
            self._sources[number] = _Source(np.array(symbol._computed()), False, target)
        elif number not in self._sources:
            self._sources[number] = _Source(symbol._values, symbol._is_parameter, target)
        return number

    def record(self, operator: Operator, values: Sequence[Any], attributes: dict[str, Any]) -> Any:
        """Add a node, and return its output or a tuple of them."""
        inputs: list[Symbol | None] = []
        forms: list[tuple[Shape, np.dtype] | None] = []
        numbers: list[int | None] = []
        follows = False
        for value in values:
            if value is not None:
                value = value if type(value) is Symbol else self.input(np.array(value))
                follows |= value._is_followed
                if value._is_followed and value.dtype is not FLOAT32 and not is_float(value.dtype):
                    self.used_integers |= not (operator is operators.cast and is_float(attributes["dtype"]))
            inputs.append(value)
            forms.append(None if value is None else (value.shape, value.dtype))
            numbers.append(None if value is None else self._number_to_read(value))
        named, outputs, new_numbers = tuple(attributes.items()), [], []
        for shape, dtype, is_smooth in _results(operator, tuple(forms), named):
            new_numbers.append(number := next(self._numbers))
            outputs.append(Symbol(self, number, shape, dtype, follows and is_smooth))
            self._pending[number] = weakref.ref(outputs[-1])
        self._records.append(Record(operator, tuple(numbers), tuple(new_numbers), named))
        if self.observer:
            self.observer(operator, inputs, outputs, attributes)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def replace(self, symbol: Symbol, result: Symbol) -> Symbol:
        """Let a symbol stand for a result that nothing else holds."""
        self._pending.pop(symbol._number, None)
        vars(symbol).clear()
        vars(symbol).update(vars(result))
        self._pending[symbol._number] = weakref.ref(symbol)
        return symbol

    def when_computed(self, symbol: Symbol, action: Callable[[np.ndarray], None]) -> None:
        self._waiting.append((symbol, action))

    def flush(self, reason: str = "", results: Sequence[Symbol] | None = None) -> None:
        """Run the nodes so far, and give every symbol that is still held its values. Only `results` get gradients."""
        if self._cache is None:
            raise UntraceableError(f"{self._scope or 'it'} needs the values of an array for {reason}")
        outputs = [symbol for reference in self._pending.values() if (symbol := reference()) is not None]
        records, sources, waiting = self._records, self._sources, self._waiting
        if outputs:
            ends = None if results is None else {result._number for result in results}
            numbers = [output._number for output in outputs]
            flags = [output._is_followed and (ends is None or output._number in ends) for output in outputs]
            kinds = [(number, source.is_parameter, source.target is None) for number, source in sources.items()]
            name = (self._precision, *records, None, *kinds, None, *numbers, None, *flags)
            problem = functools.partial(
                _problem, records, sources, dict(zip(numbers, flags, strict=True)), self._precision
            )
            done = self._cache.forward(name, problem, [source.values for source in sources.values()])
            for output, values in zip(outputs, done.outputs, strict=True):
                output._values = values
            if any(flags):
                targets = [source.target for source in sources.values() if source.target is not None]
                self._parts.append((numbers, targets, done.backward))
        self._records, self._sources, self._waiting = [], {}, []
        self._pending.clear()
        for symbol, action in waiting:
            action(symbol._computed())

    def finish(self, results: Sequence[Symbol]) -> None:
        for result in results:
            if result._values is None:
                result._base = None  # which would be a further output
        self.flush(results=results)
        self._is_open = False

    def opaque(self, inputs: Sequence[Symbol], outputs: Sequence[np.ndarray], reverse: Reverse) -> list[Symbol]:
        """Record work that was done on the values of `inputs`, and that has its own backward step."""
        symbols = [self.input(output, True) for output in outputs]
        self._parts.append(([each._number for each in symbols], [each._number for each in inputs], reverse))
        return symbols

    def lend(self, symbol: Symbol, operation: str | None, reason: str, writes: bool) -> None:
        """Prepare for untraced code to see a symbol's values, or to change them."""
        other, owner = current.recording, symbol._owner
        if other is not None and other is not self and symbol._is_followed and self._parts:
            other._refuse("an array that another call of forward made")
        if not self._is_open:
            return
        if (
            symbol._values is None
            or symbol._number in self._sources
            or owner._number in self._sources
            or self._cache is None
        ):
            self.flush(reason)
        owner._is_lent = True
        if symbol._is_followed and not is_float(symbol.dtype):
            self.used_integers = True
        elif symbol._is_followed:
            self._untraced = self._untraced or operation
            if writes:
                self._refuse(reason)
            elif owner._number not in self._lent:
                self._lent[owner._number] = owner._computed(), np.array(owner._computed())

    def _refuse(self, reason: str | None) -> None:
        if reason and not self.fault:
            self.fault = reason, self._scope

    def note_constant(self) -> None:
        """A plain number or array enters the graph. It may have come from an operation that was not traced."""
        self._refuse(self._untraced)

    def scope(self, name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a user's code, and check that it has lost no gradient."""
        outer, self._scope = self._scope, name
        self._depth += 1
        try:
            result = function(*arguments, **options)
            parts = result if isinstance(result, tuple) else [result]
            if not all(isinstance(part, Symbol) and part._is_followed for part in parts):
                self.note_constant()
            if self._depth == 1:
                if not all(np.array_equal(*pair, equal_nan=True) for pair in self._lent.values()):
                    self._refuse("a change in place")
                self._untraced, self._lent = None, {}
            return result
        finally:
            self._scope, self._depth = outer, self._depth - 1

    def backward(self, gradients: dict[int, np.ndarray]) -> None:
        """Replace the gradients of the results with those of the followed inputs, all by their symbols' numbers."""
        while self._parts:
            outputs, inputs, reverse = self._parts.pop()
            found = [gradients.pop(number, None) for number in outputs]
            if any(each is not None for each in found):
                for number, gradient in zip(inputs, reverse(found), strict=True):
                    if gradient is not None:
                        gradients[number] = summed(gradients[number], gradient) if number in gradients else gradient

    def graph(self, inputs: Sequence[Input], outputs: Sequence[Symbol], names: dict[int, str] | None = None) -> Graph:
        """All that was recorded, with the arrays that it has met as constants. `names` are those of nodes.

        The `inputs` are the first placeholders. Their symbols may since have been replaced.
        """
        numbers = [self._number_to_read(output) for output in outputs]
        renamed = {str(number): input.name for number, input in enumerate(inputs)}

        def rename(values: Sequence[str]) -> list[str]:
            return [renamed.get(value, value) for value in values]

        nodes = [record.node((names or {}).get(record.outputs[0], "")) for record in self._records]
        nodes = [node._replace(inputs=rename(node.inputs)) for node in nodes]
        constants = {str(number): source.values for number, source in self._sources.items()}
        return Graph(nodes, constants, list(inputs), rename([str(number) for number in numbers]))


def _problem(
    records: Sequence[Record], sources: dict[int, _Source], outputs: dict[int, bool], precision: str
) -> Problem:
    """`outputs` says which of them get a gradient."""
    nodes, names = [record.node() for record in records], []
    for number, is_followed in outputs.items():
        names.append(str(number) if is_followed else f"{number} detached")
        if not is_followed:
            nodes.append(Node(names[-1], "detach", operators.detach, [str(number)], names[-1:], {}))
    inputs = [Input(str(number), source.values.dtype.newbyteorder("=")) for number, source in sources.items()]
    parameters = {str(number) for number, source in sources.items() if source.is_parameter}
    wanted = [str(number) for number, source in sources.items() if source.target is not None]
    return Problem(Graph(nodes, {}, inputs, names, precision=precision), parameters, wanted)


def traced_graph(function: Callable[..., Any], inputs: Sequence[Input]) -> Graph:
    """The graph of a function that returns one symbol or several, for inputs of these very shapes."""
    recording = Recording(None)
    symbols = [recording.placeholder(input.shape, input.dtype) for input in inputs]  # type: ignore[arg-type]
    outer, current.recording = current.recording, recording
    try:
        result = function(*symbols)
    finally:
        current.recording = outer
    outputs = [recording.operand(part) for part in (result if isinstance(result, tuple | list) else [result])]
    return recording.graph(inputs, outputs)
