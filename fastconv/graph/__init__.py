"""The graph behind `fastconv.onnx.load`, `Layer.freeze` and training.

A graph is a list of nodes, each a Python function of values. The nodes are *traced*: called on `Tensor` placeholders,
so that whatever depends only on shapes and constants is computed at once, and the rest is recorded as steps. The steps
are fused once, and for each shape of input they are copied, given places in one block of memory, and bound to it.
"""

from fastconv.graph.network import Network, Profile, Timing

__all__ = ["Network", "Profile", "Timing"]
