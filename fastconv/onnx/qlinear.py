"""The operators on quantised tensors, each as DequantizeLinear, an operator on floats, and QuantizeLinear."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastconv.onnx.data import DTYPES, messages

if TYPE_CHECKING:
    from fastconv.onnx.translation import NodeUse

_OPSET = 21


class _Form(NamedTuple):
    """Where an operator has its inputs. A quantised tensor is followed by its scale and its zero point."""

    kind: str
    #: The places of the quantised tensors, each with the axis along which its scale may vary.
    operands: Sequence[tuple[int, int]]
    #: The place of the output's scale.
    output: int
    #: The place of 32-bit integers, whose scale is the product of the operands'.
    bias: int | None = None


_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_FORMS = {
    "QLinearConv": _Form("Conv", [(0, 1), (3, 0)], 6, bias=8),
    "QLinearMatMul": _Form("MatMul", [(0, -2), (3, -1)], 6),
    "com.microsoft.QGemm": _Form("Gemm", [(0, 0), (3, 1)], 7, bias=6),
    "com.microsoft.QLinearConcat": _Form("Concat", [], 0),
    "com.microsoft.QLinearWhere": _Form("Where", [(1, 1), (4, 1)], 7),
    **{f"com.microsoft.QLinear{kind}": _Form(kind, [(0, 1), (3, 1)], 6) for kind in ("Add", "Mul")},
    **{f"com.microsoft.QLinear{kind}": _Form(kind, [(0, 1)], 3) for kind in _UNARY},
}
_ALIASES = {f"com.microsoft.{kind}": kind for kind in ("DequantizeLinear", "QuantizeLinear")}
KINDS = frozenset([*_FORMS, *_ALIASES])


def _integers(**values: int) -> dict[str, Any]:
    proto = messages().AttributeProto
    return {name: proto(name=name, type=proto.INT, i=value) for name, value in values.items()}


def expanded(call: "NodeUse", dtypes: Sequence[np.dtype]) -> tuple[list["NodeUse"], int]:
    """The standard nodes that do the work of one of `KINDS` on inputs of these dtypes, and their opset."""
    if call.kind in _ALIASES:
        return [call._replace(kind=_ALIASES[call.kind])], _OPSET
    form, attributes, opset = _FORMS[call.kind], dict(call.attributes), _OPSET
    inputs, operands = [*call.inputs, *[""] * 9], form.operands
    if form.kind == "Concat":
        operands = [(place, 1) for place in range(2, max(len(call.inputs), 3), 3)]
    elif form.kind == "Gemm":
        if "transB" in attributes and attributes["transB"].i:
            operands = [operands[0], (3, 0)]
        if "alpha" in attributes:
            attributes["beta"] = attributes["alpha"]
    elif form.kind == "Softmax":
        opset = attributes.pop("opset").i if "opset" in attributes else opset
        attributes = _integers(axis=-1) | attributes
    if "channels_last" in attributes and not attributes["channels_last"].i:
        del attributes["channels_last"]
    required = [place + offset for place, _ in operands for offset in (0, 1)] + [form.output] * (form.kind != "Gemm")
    if missing := [place + 1 for place in required if not inputs[place]]:
        raise ValueError(f"{call.kind} {call.name!r} lacks input {missing[0]}")
    parts = []

    def add(kind: str, sources: list[str], role: str, attributes: dict[str, Any]) -> str:
        outputs = [f"{call.outputs[0]}: {role}"] if role else call.outputs
        parts.append(call._replace(kind=kind, inputs=sources, outputs=outputs, attributes=attributes))
        return outputs[0]

    floats = inputs[: form.kind == "Where"] + [
        add("DequantizeLinear", inputs[place : place + 3], f"input {place + 1}", _integers(axis=axis))
        for place, axis in operands
    ]
    if form.bias and inputs[form.bias]:
        scale = add("Mul", [inputs[1], inputs[4]], "bias scale", {})
        floats.append(add("Mul", [add("Cast", [inputs[form.bias]], "bias steps", _integers(to=1)), scale], "bias", {}))
    if not inputs[form.output]:
        add(form.kind, floats, "", attributes)
        return parts, opset
    result, (scale, zero_point) = add(form.kind, floats, "floats", attributes), inputs[form.output : form.output + 2]
    element_type = next(number for number, dtype in DTYPES.items() if dtype == dtypes[operands[0][0]])
    add("QuantizeLinear", [result, scale, zero_point], "", {} if zero_point else _integers(output_dtype=element_type))
    return parts, opset
