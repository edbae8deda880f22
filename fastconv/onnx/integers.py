"""Keep a quantised model's activations in 8 bits: replace its nodes by ones that read and write bytes.

Every value keeps its name and its meaning. New nodes compute the unsigned bytes behind the values, and read each other.
So the nodes on floats or signed integers between them run only if something else needs them.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._ops.quantized import INT8, UINT8, Levels, Requantization
from fastconv.graph import quantized
from fastconv.graph.movement import reshape
from fastconv.graph.structure import Node, needed_nodes, trace
from fastconv.graph.tensors import Value
from fastconv.onnx import layers

# fmt: off
_ELEMENTWISE = frozenset([
    "Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Identity",
    "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Selu", "Sigmoid", "Softplus",
    "Sqrt", "Sub", "Swish", "Tanh",
])
_MOVING = frozenset([
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "MaxPool", "Pad", "Reshape", "Resize", "Slice",
    "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze", "Upsample",
])
# fmt: on
_INTEGER_KINDS = ("ConvInteger", "MatMulInteger")
_LAYER = "8-bit layer"
_BYTES = np.arange(256, dtype=UINT8)
_OFFSETS = {UINT8: 0, INT8: 128}  # from integers to unsigned bytes
_LARGEST_SCALE = 2.0**40  # or its inverse; a product of three then fits in float32
_MOST_NODES_BEFORE_QUANTIZING = 16


class _Table(NamedTuple):
    """A value that is a function of one tensor of bytes, element by element."""

    source: str
    values: np.ndarray
    #: On which all the values lie, if that is known.
    levels: Levels | None = None
    #: Nothing but this value depends on the source.
    is_private: bool = True


def in_eight_bits(
    nodes: list[Node], constants: MutableMapping[str, np.ndarray], dtypes: Mapping[str, np.dtype],
    outputs: Sequence[str], overridable: Collection[str],
) -> list[Node]:  # fmt: skip
    """The new nodes. Those that they read are added to `constants`."""
    if not any(node.kind in ("DequantizeLinear", *_INTEGER_KINDS) for node in nodes):
        return nodes
    known = {name: value for name, value in constants.items() if name not in overridable}
    nodes = _folded(nodes, known, dtypes)
    rewriter = _Rewriter(known, dtypes, [*outputs, *(name for node in nodes for name in node.inputs)])
    for node in nodes:
        rewriter.add(node)
    constants.update(known)
    fixed = {"", *known}
    for node in nodes:
        if fixed.issuperset(node.inputs):
            fixed.update(node.outputs)
    # Above all, weights that only integer layers read are never dequantised.
    computed = (name for node in nodes for name in node.outputs if name not in fixed)
    return needed_nodes(rewriter.nodes, [*outputs, *computed])


def _folded(nodes: list[Node], constants: dict[str, np.ndarray], dtypes: Mapping[str, np.dtype]) -> list[Node]:
    """Compute what follows from constants, short of dequantising tensors of bytes, and return the other nodes."""
    known, fixed, others = {"", *constants}, [], []
    for node in nodes:
        has_bytes = node.kind == "DequantizeLinear" and dtypes.get(node.inputs[0]) in _OFFSETS
        is_number = has_bytes and node.inputs[0] in constants and constants[node.inputs[0]].size == 1
        if node.eager or not known.issuperset(node.inputs) or (has_bytes and not is_number):
            others.append(node)
        else:
            known.update(node.outputs)
            fixed.append(node)
    trace(fixed, constants)
    constants.pop("", None)
    return others


def _rounded(values: np.ndarray, levels: Levels) -> np.ndarray:
    with np.errstate(all="ignore"):
        steps = np.rint(values.astype(FLOAT32) / np.float32(levels.scale)) + levels.zero_point
    return np.fmin(np.fmax(steps, levels.lowest), levels.highest).astype(UINT8)


def _layer(
    input: Value, zero_point: Value, weight: np.ndarray, residual: Value | None, *, window: dict[str, Any] | None,
    **options: Any,
) -> Value:  # fmt: skip
    spec = None if window is None else layers.conv_spec(input, weight, **window)
    return quantized.convolution(input, zero_point, weight, residual, spec, **options)


def _with_an_axis(input: Value) -> Value:
    return input if input.ndim else reshape(input, (1,))


def _moved(node: Node) -> int:
    """How many of a node's first inputs it only picks elements from, in a way that is fast on bytes too."""
    if node.kind not in _MOVING or node.attributes.get("mode") in ("linear", "cubic", "edge", "reflect", "wrap"):
        return 0
    return len(node.inputs) if node.kind == "Concat" else int(node.kind == "Split" or len(node.outputs) == 1)


class _Rewriter:
    def __init__(self, constants: dict[str, np.ndarray], dtypes: Mapping[str, np.dtype], read: Sequence[str]) -> None:
        self.constants, self.dtypes, self.readers = constants, dict(dtypes), collections.Counter(read)
        self.nodes: list[Node] = []
        self.places: dict[str, int] = {}
        self.tables: dict[str, _Table] = {}
        self._lookups: dict[tuple[str, bytes], str] = {}
        #: For a source, the same as broadcast with a vector of one number.
        self._with_axis: dict[str, str] = {}
        self._count = 0

    def add(self, node: Node) -> None:
        if node.kind == "QuantizeLinear":
            node = self.quantize(node) or node
        elif node.kind == "DequantizeLinear":
            node = self.dequantize(node) or node
        elif node.kind in ("Conv", "Gemm", "MatMul"):
            node = self.float_layer(node) or node
        elif node.kind in _INTEGER_KINDS:
            node = self.integer_layer(node) or node
        elif node.kind == "Cast" and node.attributes.get("to") == 1 and (layer := self.private_layer(node.inputs[0])):
            if layer.attributes["scale"] is None:
                node = layer._replace(outputs=node.outputs, attributes=layer.attributes | {"scale": np.ones(1)})
        elif node.kind in _ELEMENTWISE:
            self.tabulate(node)
        elif _moved(node):
            self.move(node)
        self.append(node)

    def append(self, node: Node) -> None:
        self.places.update(dict.fromkeys(node.outputs, len(self.nodes)))
        self.nodes.append(node)

    def writer(self, name: str) -> Node | None:
        return self.nodes[self.places[name]] if name in self.places else None

    def new_name(self, base: str) -> str:
        self._count += 1
        return f"{base}: bytes {self._count}"

    def constant(self, base: str, array: np.ndarray) -> str:
        name = self.new_name(base)
        self.constants[name] = array
        return name

    def emit(self, node: Node, **changes: Any) -> str:
        """Add a changed copy of a node, with outputs of its own, and return the first."""
        self.append(node._replace(outputs=list(map(self.new_name, node.outputs)), **changes))
        return self.nodes[-1].outputs[0]

    def numbers(self, names: Sequence[str]) -> list[Any] | None:
        """The values of constants of one element, with None for those that are left out."""
        arrays = [self.constants.get(name) for name in names]
        if any(name and (array is None or array.size != 1) for name, array in zip(names, arrays, strict=True)):
            return None
        return [None if array is None else array.item() for array in arrays]

    def levels(self, node: Node, integers: str) -> Levels | None:
        """Those of a node that quantises or dequantises a whole tensor alike, for unsigned bytes."""
        dtype, numbers = self.dtypes.get(integers), self.numbers([*node.inputs, ""][1:3])
        if dtype not in _OFFSETS or not numbers or not 1 / _LARGEST_SCALE < numbers[0] < _LARGEST_SCALE:
            return None
        if self.constants[node.inputs[1]].dtype != FLOAT32 or any(
            self.dtypes[n] != dtype for n in node.inputs[2:] if n
        ):
            return None
        return Levels(numbers[0], (numbers[1] or 0) + _OFFSETS[dtype])

    def table(self, name: str) -> _Table | None:
        table, dtype = self.tables.get(name), self.dtypes.get(name)
        if table is None and dtype in _OFFSETS:
            table = _Table(name, _BYTES.view(dtype))
        return table and table._replace(is_private=table.is_private and self.readers[name] == 1)

    def tabulate(self, node: Node) -> None:
        """An elementwise node on numbers and on functions of one source is such a function too."""
        arrays = {name: self.constants[name] for name in node.inputs if name in self.constants}
        tables = {name: self.table(name) for name in node.inputs if name and name not in arrays}
        sources = {table.source for table in tables.values() if table}
        sources -= {source for source in sources if self._with_axis.get(source, source) in sources - {source}}
        if None in tables.values() or len(sources) != 1 or any(a.shape not in ((), (1,)) for a in arrays.values()):
            return
        source = sources.pop()
        if any(array.ndim for array in arrays.values()):
            if source not in self._with_axis:
                view = self.emit(_calling(node, _with_an_axis, [source]))
                self._with_axis[source] = self._with_axis[view] = view
                self.dtypes[view] = self.dtypes.get(source, UINT8)
            source = self._with_axis[source]
        values = arrays | {name: table.values for name, table in tables.items() if table}
        with contextlib.suppress(ValueError):  # tracing the node itself will raise it again
            trace([node], values)
            self.tables[node.outputs[0]] = _Table(source, values[node.outputs[0]], is_private=False)

    def move(self, node: Node) -> None:
        """Move the bytes behind the inputs, if they stand for the same values."""
        count = _moved(node)
        tables = [self.tables.get(name) for name in node.inputs[:count]]
        first = tables[0]
        if not first or not all(table and np.array_equal(table.values, first.values) for table in tables):
            return
        if node.kind == "MaxPool" and not (first.values[1:] >= first.values[:-1]).all():
            return
        sources = [table.source for table in tables if table]
        if any(self.dtypes.get(source, UINT8) != UINT8 for source in sources):
            return
        others = list(node.inputs[count:])
        if node.kind == "Pad":
            fill = self.numbers([*others, ""][1:2])
            if not fill or not (found := _BYTES[first.values == (fill[0] or 0)]).size:
                return
            others[1:2] = [self.constant(node.outputs[0], np.array(found[0]))]
        self.emit(node, inputs=[*sources, *others])
        for name, source in zip(node.outputs, self.nodes[-1].outputs, strict=True):
            self.tables[name] = first._replace(source=source, is_private=False)

    def quantize(self, node: Node) -> Node | None:
        (output,), input = node.outputs, node.inputs[0]
        levels = self.levels(node, output)
        if not levels or self.dtypes.get(input, FLOAT32) not in (FLOAT32, np.float16):
            return None
        table = self.table(input)
        if table:
            table = table._replace(values=_rounded(table.values, levels), levels=None)
        else:
            table = _Table(self.bytes_of(input, levels, node), _BYTES)
        dtype = self.dtypes[output]
        table = self.tables[output] = table._replace(values=(table.values - np.uint8(_OFFSETS[dtype])).view(dtype))
        return _calling(node, quantized.look_up, [table.source], table=table.values)

    def dequantize(self, node: Node) -> Node | None:
        (output,), input = node.outputs, node.inputs[0]
        levels, table = self.levels(node, input), self.table(input)
        if not (levels and table):
            return None
        steps = table.values.astype(FLOAT32) - (levels.zero_point - _OFFSETS[self.dtypes[input]])
        self.tables[output] = table._replace(values=steps * np.float32(levels.scale), levels=levels)
        if input in self.constants:
            return None
        return _calling(node, quantized.convert_by, [self.bytes_of(output, levels, node)], levels=levels)

    def looked_up(self, source: str, table: np.ndarray, owner: Node) -> str:
        if self.dtypes.get(source, UINT8) == UINT8 and np.array_equal(table, _BYTES):
            return source
        key, writer = (source, table.tobytes()), self.writer(source)
        if key not in self._lookups:
            # Before it is enlarged, a tensor has fewer elements to look up.
            resizing = writer if writer and writer.kind in ("Resize", "Upsample") and _moved(writer) else None
            smaller = resizing.inputs[0] if resizing else source
            found = self.emit(_calling(owner, quantized.look_up, [smaller], table=table))
            self._lookups[key] = self.emit(resizing, inputs=[found, *resizing.inputs[1:]]) if resizing else found
        return self._lookups[key]

    def bytes_of(self, name: str, levels: Levels, owner: Node, depth: int = 0) -> str:
        """The name of a value's quantised form. The nodes before it do the rounding, as far as they can."""
        if table := self.table(name):
            return self.looked_up(table.source, _rounded(table.values, levels), owner)
        node = self.writer(name) if self.readers[name] == 1 and depth < _MOST_NODES_BEFORE_QUANTIZING else None
        if node and node.kind in ("Clip", "Relu") and (bounds := self.numbers([*node.inputs, "", ""][1:3])):
            lower, upper = (0, None) if node.kind == "Relu" else bounds
            limits = np.array([-np.inf if lower is None else lower, np.inf if upper is None else upper])
            lowest, highest = _rounded(limits, levels).tolist()
            if not np.isnan(limits).any():
                levels = levels._replace(lowest=min(lowest, highest), highest=highest)
                return self.bytes_of(node.inputs[0], levels, owner, depth + 1)
        if node and node.kind in ("Concat", "MaxPool") and _moved(node):
            return self.emit(node, inputs=[self.bytes_of(input, levels, owner, depth + 1) for input in node.inputs])
        if node and node.kind == _LAYER:
            return self.emit(node, attributes=node.attributes | {"rounding": Requantization(levels)})
        found = self.arithmetic(node, levels) if node and node.kind in ("Add", "Mul") else None
        return found or self.emit(_calling(owner, quantized.convert_by, [name], levels=levels))

    def operand(self, name: str, owner: Node) -> tuple[str, Levels] | None:
        """The bytes that a value was dequantised from."""
        table = self.tables.get(name)
        return (self.bytes_of(name, table.levels, owner), table.levels) if table and table.levels else None

    def private_layer(self, name: str) -> Node | None:
        """The layer, still without a residual, that computes a value or the bytes behind it for one reader alone."""
        table = self.table(name)
        if table and not (table.is_private and table.levels and (_rounded(table.values, table.levels) == _BYTES).all()):
            return None
        node = self.writer(table.source if table else name) if self.readers[name] == 1 else None
        if not node or node.kind != _LAYER or node.inputs[3]:
            return None
        own = node.attributes["rounding"].result
        return node if not (table and table.levels) or own[:2] == table.levels[:2] else None

    def arithmetic(self, node: Node, levels: Levels) -> str | None:
        """A sum joins the later one of the layers that compute its terms."""
        first, second = sorted(node.inputs, key=lambda name: self.places.get(self.source(name), -1), reverse=True)
        for term, other in [(first, second), (second, first)] * (node.kind == "Add"):
            if (layer := self.private_layer(term)) and (residual := self.operand(other, node)):
                rounding = Requantization(levels, layer.attributes["rounding"].result, residual[1])
                inputs, attributes = [*layer.inputs[:3], residual[0]], layer.attributes | {"rounding": rounding}
                return self.emit(layer, name=f"{layer.name} + {node.name}", inputs=inputs, attributes=attributes)
        left, right = self.operand(first, node), self.operand(second, node)
        if not (left and right):
            return None
        options = {"multiplies": node.kind == "Mul", "levels": (levels, left[1], right[1])}
        return self.emit(_calling(node, quantized.combine, [left[0], right[0]], **options))

    def source(self, name: str) -> str:
        return self.tables[name].source if name in self.tables else name

    def integer_weight(self, node: Node, name: str, zero_point: str) -> np.ndarray | None:
        """Constant weights less their zero point, with the outputs first, if no sum can pass 32 bits."""
        weight = self.constants.get(name)
        if weight is None or weight.dtype not in _OFFSETS or not weight.size:
            return None
        if not (3 <= weight.ndim <= 5 if node.kind.startswith("Conv") else weight.ndim == 2):
            return None
        weight = weight.T if _output_axis(node) else weight
        offsets = self.constants.get(zero_point) if zero_point else np.zeros((), weight.dtype)
        if offsets is None or offsets.dtype != weight.dtype or offsets.shape not in ((), (1,), (len(weight),)):
            return None
        if offsets.any() or weight.dtype != INT8:
            weight = weight.astype(np.int16) - offsets.reshape(-1, *[1] * (weight.ndim - 1))
            weight = weight.astype(INT8) if -128 <= weight.min() <= weight.max() < 128 else weight
        if weight[0].size * 255 * 255 >= 2**31:
            sizes = np.abs(weight.astype(np.int16)).reshape(len(weight), -1).sum(1, np.int64)
            return weight if sizes.max() * 255 < 2**31 else None
        return weight

    def layer(
        self, node: Node, input: str, zero_point: str, weight: np.ndarray, scale: np.ndarray | None, bias: np.ndarray
    ) -> Node:
        window = node.attributes if node.kind.startswith("Conv") else None
        inputs = [input, zero_point, self.constant(node.inputs[1], weight), ""]
        options = {"window": window, "scale": scale, "bias": bias, "rounding": Requantization()}
        return node._replace(kind=_LAYER, function=_layer, inputs=inputs, attributes=options, static=inputs[2:3])

    def float_layer(self, node: Node) -> Node | None:
        """A convolution or a product whose input and weights are both dequantised."""
        source, options = self.writer(node.inputs[1]), node.attributes
        if (
            not source
            or source.kind != "DequantizeLinear"
            or source.attributes.get("block_size")
            or options.get("transA")
        ):
            return None
        name, scale_name, zero_point, *_ = *source.inputs, ""
        input, scale = self.operand(node.inputs[0], node), self.constants.get(scale_name)
        weight = self.integer_weight(node, name, zero_point) if input else None
        if not input or weight is None or scale is None or scale.shape not in ((), (1,), (len(weight),)):
            return None
        varies = scale.size > 1 or (zero_point and self.constants[zero_point].size > 1)
        if varies and source.attributes.get("axis", 1) not in (_output_axis(node), _output_axis(node) - weight.ndim):
            return None
        bias_name = [*node.inputs, ""][2] if options.get("beta", 1) else ""
        bias = self.constants.get(bias_name) if bias_name else np.zeros(len(weight))
        shapes = [(len(weight),), *[(), (1,), (1, len(weight))] * (node.kind == "Gemm")]
        scale = scale.ravel().astype(FLOAT64) * options.get("alpha", 1)
        if bias is None or bias.shape not in shapes or not (np.abs(scale) < _LARGEST_SCALE).all():
            return None
        zero_point = self.constant(node.inputs[0], np.array(input[1].zero_point, UINT8))
        bias = bias.ravel().astype(FLOAT64) * options.get("beta", 1)
        return self.layer(node, input[0], zero_point, weight, scale * input[1].scale, bias)

    def integer_layer(self, node: Node) -> Node | None:
        """ConvInteger or MatMulInteger, whose input has one zero point."""
        input, name, zero_point, weight_zero_point, *_ = *node.inputs, "", ""
        writer, weight = self.writer(zero_point), self.integer_weight(node, name, weight_zero_point)
        is_one = self.numbers([zero_point]) or (writer and writer.kind == "DynamicQuantizeLinear")
        if weight is None or not is_one or any(self.dtypes.get(n) != UINT8 for n in (input, zero_point) if n):
            return None
        return self.layer(
            node, input, zero_point or self.constant(input, np.zeros((), UINT8)), weight, None, np.zeros(1)
        )


def _output_axis(node: Node) -> int:
    """Of a layer's weights."""
    return 0 if node.kind.startswith("Conv") or node.attributes.get("transB") else 1


def _calling(node: Node, function: Callable[..., Value], inputs: list[str], **attributes: Any) -> Node:
    """A node with another's name and outputs."""
    return Node(node.name, f"8-bit {node.kind}", function, inputs, node.outputs, attributes, any_size=True)
