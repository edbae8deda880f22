"""ONNX's standard backend interface. The module itself is a backend, as is its class `Backend`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper
from onnx.backend import base

from fastconv.onnx.loading import OPSETS, Model, UnsupportedModelError, load


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, network: Model) -> None:
        self.network = network

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Run on one array, a list of them or a dictionary of them. The outputs can be indexed by name too."""
        if isinstance(inputs, Mapping):
            results = self.network(**inputs)
        else:
            results = self.network(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        outputs = base.namedtupledict("Outputs", self.network.outputs)
        return outputs(*(results if isinstance(results, tuple) else [results]))


class Backend(base.Backend):
    """Runs models on the CPU."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device)
        except UnsupportedModelError:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise UnsupportedModelError(f'device must be "CPU", got {device!r}')
        return BackendRep(load(model, free_axes=options.get("free_axes", False)))

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Run one node on a list of arrays, as of the option ``opset_version`` or else the newest opset."""
        arrays = {name: np.asarray(array) for name, array in zip(filter(None, node.input), inputs, strict=True)}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", options.get("opset_version", OPSETS[-1]))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device).run(arrays)


is_compatible, prepare, run_model = Backend.is_compatible, Backend.prepare, Backend.run_model
run_node, supports_device = Backend.run_node, Backend.supports_device
