"""What ran on fastconv, and what stayed with PyTorch."""

import collections
from typing import NamedTuple


class Leftover(NamedTuple):
    """One call that stayed with PyTorch."""

    operator: str
    reason: str
    source: str  #: the file and line of the call


class Report(NamedTuple):
    """What `explain` found. It prints as a table. Views and arithmetic on sizes are not counted.

    Attributes
    ----------
    operators : int
        How many calls of operators ran on fastconv.
    parts : int
        How many pieces those were cut into, by what stayed and by breaks between graphs.
    graphs : int
        How many graphs PyTorch's compiler had captured.
    left : tuple
        The ``operator``, ``reason`` and ``source`` of each call that stayed with PyTorch.
    compared_bytes : int
        How much of the weights is read at every call, to see whether they have changed.
    """

    operators: int
    parts: int
    graphs: int
    left: tuple[Leftover, ...]
    compared_bytes: int

    def __str__(self) -> str:
        lines = [
            f"operators on fastconv: {self.operators}, parts: {self.parts}, graphs: {self.graphs}",
            f"weights compared at every call: {self.compared_bytes / 2**20:.1f} MiB",
            f"operators left to PyTorch: {len(self.left)}",
        ]
        for (operator, reason, source), count in collections.Counter(self.left).items():
            lines.append(f"{count:5} {operator}: {reason}" + f" ({source})" * bool(source))
        return "\n".join(lines)
