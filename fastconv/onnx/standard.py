"""What the onnx package knows of an operator that we lack: its function, its types and its reference implementation.

Importing that package takes longer than loading most models, so only those that need it do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastconv._core.caches import cached_property
from fastconv.onnx.data import DTYPES, widened

_DOMAINS = ("", "ai.onnx.preview")
_ELEMENT_TYPES = {dtype: number for number, dtype in DTYPES.items()}


def find(kind: str, domain: str, opsets: Mapping[str, int]) -> Any:
    """The schema of an operator that may be tried, or None."""
    if domain not in _DOMAINS or domain not in opsets or kind == "ImageDecoder" or not isinstance(kind, str):
        return None
    from onnx import defs

    try:
        return defs.get_schema(kind, opsets[domain], domain)
    except defs.SchemaError:
        return None


class TypedUse:
    """One use of an operator, on inputs of known dtypes. Its values are named by their places."""

    def __init__(
        self,
        schema: Any,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
        dtypes: Sequence[np.dtype],
        opsets: Mapping[str, int],
    ) -> None:
        import onnx
        from onnx import checker, helper

        self.schema, self.name, self.opsets = schema, name, dict(opsets)
        self.proto = helper.make_node(
            schema.name,
            [given and f"input {index}" for index, given in enumerate(inputs)],
            [given and f"output {index}" for index, given in enumerate(outputs)],
            domain=schema.domain,
        )
        for key, attribute in attributes.items():
            self.proto.attribute.append(attribute)
            self.proto.attribute[-1].name = key
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, self.opsets
        try:
            checker.check_node(self.proto, context)
        except checker.ValidationError as error:
            raise ValueError(f"in {schema.name} {name!r}: {str(error).partition('==>')[0].strip()}") from error
        self.dtypes = {input: dtype for input, dtype in zip(self.proto.input, dtypes, strict=True) if input}
        self.types = {key: helper.make_tensor_type_proto(_ELEMENT_TYPES[d], None) for key, d in self.dtypes.items()}

    def function(self) -> Any:
        """The FunctionProto that defines the operator by others, or None."""
        import onnx

        schema, content = self.schema, b""
        versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
        if not versions:
            return None
        version = max((found for found in versions if found <= self.opsets[schema.domain]), default=min(versions))
        if version in schema.function_opset_versions:
            content = schema.get_function_with_opset_version(version)
        else:
            types = [self.types.get(input, onnx.TypeProto()).SerializeToString() for input in self.proto.input]
            node = self.proto.SerializeToString()
            content = schema.get_context_dependent_function_with_opset_version(version, node, types)
        function = onnx.FunctionProto.FromString(content)
        function.name = schema.name
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        function.attribute_proto.extend(default for default in defaults if default.name)
        return function if function.node else None

    def output_types(self) -> list[int]:
        """The outputs' element types, or none if they are not all tensors."""
        from onnx import checker, helper, shape_inference

        imports = [helper.make_opsetid(*pair) for pair in self.opsets.items()]
        try:
            found = shape_inference.infer_node_outputs(self.schema, self.proto, self.types, opset_imports=imports)
        except (checker.ValidationError, shape_inference.InferenceError) as error:
            raise ValueError(f"in {self.schema.name} {self.name!r}: {error}") from error
        types = [found[name].tensor_type.elem_type if name in found else 0 for name in self.proto.output if name]
        return types if all(types) else []

    def is_implemented(self) -> bool:
        try:
            return bool(self.reference(()).evaluator)
        except (NotImplementedError, RuntimeError):
            return False

    def reference(self, dtypes: Sequence[np.dtype]) -> "Reference":
        """A function that runs the node, whose outputs have these dtypes."""
        from onnx import helper

        inputs = [helper.make_value_info(name, kind) for name, kind in self.types.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.proto.output if name]
        imports = [helper.make_opsetid(*pair) for pair in self.opsets.items()]
        model = helper.make_model(helper.make_graph([self.proto], "node", inputs, outputs), opset_imports=imports)
        return Reference(model.SerializeToString(), self.dtypes, dtypes)


class Reference:
    """Runs a model of one node on `onnx.reference`."""

    def __init__(self, model: bytes, inputs: Mapping[str, np.dtype], outputs: Sequence[np.dtype]) -> None:
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference, (self.model, self.inputs, self.outputs)

    @cached_property
    def evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self.model)

    def __call__(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        feeds = {
            name: array.astype(dtype, "C") for (name, dtype), array in zip(self.inputs.items(), arrays, strict=True)
        }
        try:
            results = self.evaluator.run(None, feeds)
        except (AssertionError, AttributeError, KeyError, RuntimeError) as error:
            raise ValueError(str(error)) from error
        return tuple(np.asarray(result, widened(dtype)) for result, dtype in zip(results, self.outputs, strict=True))
