"""Programs of minima and maxima of whole rows, which give one rank of a footprint.

A program first combines the rows that each column of the footprint holds. Neighbouring outputs share that work, because
they read the same combined row with different shifts. Equal columns side by side are then combined by doubling.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastconv._core.caches import capped_cache
from fastconv.filters.operations import EXCHANGE, HIGHEST, LOWEST, MOST_OPERANDS, SLIDING_HIGHEST, SLIDING_LOWEST

_SHORTEST_SLIDE = 8  # vectors; doubling is quicker for a shorter run

Wire = tuple[int, int]  # a row's number, and how many pixels to the right it is read
Wires = list[Wire]


class Program(NamedTuple):
    instructions: np.ndarray  # a `RowInstruction` of ranks/programs.pxi in each row
    slots: int  # rows of scratch
    folds_rows: bool = False  # the kernel makes two rows of each plane of a tall box
    is_highest: bool = False
    reports_nan: bool = False


class _Builder:
    """Numbers the rows: first the input's, then two for each operation."""

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.operations: list[tuple[int, int, Sequence[Wire]]] = []

    def add(self, operation: int, operands: Sequence[Wire], count: int = 0) -> Wire:
        shift = min(shift for _, shift in operands)
        self.operations.append((operation, count or len(operands), _shifted(operands, -shift)))
        return self.inputs + 2 * (len(self.operations) - 1), shift

    def pick(self, operation: int, wires: Wires) -> Wire:
        """The lowest or the highest of any number."""
        while len(wires) > 1:
            wires = [self.add(operation, wires[:MOST_OPERANDS]), *wires[MOST_OPERANDS:]]
        return wires[0]

    def exchange(self, first: Wire, second: Wire) -> Wires:
        row, shift = self.add(EXCHANGE, (first, second))
        return [(row, shift), (row + 1, shift)]

    def merge(self, first: Wires, second: Wires) -> Wires:
        """Batcher's odd-even merge of two sorted runs."""
        if not first or not second:
            return first or second
        if len(first) == len(second) == 1:
            return self.exchange(first[0], second[0])
        evens, odds = self.merge(first[::2], second[::2]), self.merge(first[1::2], second[1::2])
        pairs = [self.exchange(odd, even) for odd, even in zip(odds, evens[1:], strict=False)]
        return [evens[0], *itertools.chain(*pairs), *odds[len(pairs) :], *evens[len(pairs) + 1 :]]

    def merge_down_to(self, count: int, runs: list[Wires]) -> list[Wires]:
        """Merge the two shortest, until so many remain."""
        heap = sorted((len(run), run) for run in runs)
        while len(heap) > count:
            merged = self.merge(heapq.heappop(heap)[1], heapq.heappop(heap)[1])
            heapq.heappush(heap, (len(merged), merged))
        return [run for _, run in heap]

    def select(self, rank: int, first: Wires, second: Wires) -> Wire:
        """One rank of two sorted runs: the lowest of the highest elements of all their starts of that length."""
        highest = [
            self.pick(HIGHEST, first[:taken][-1:] + second[: rank + 1 - taken][-1:])
            for taken in range(max(rank + 1 - len(second), 0), min(rank + 1, len(first)) + 1)
        ]
        return self.pick(LOWEST, highest)

    def finish(self, result: Wire) -> tuple[np.ndarray, int]:
        """Drop what the result does not need, and give each row a slot for as long as it is read."""
        row, shift = result
        if shift or row < self.inputs or self.operations[(row - self.inputs) // 2][0] not in (LOWEST, HIGHEST):
            self.operations.append((LOWEST, 1, [result]))
            row = self.inputs + 2 * (len(self.operations) - 1)
        reaches, kept = {row: 0}, []
        for number, (operation, count, operands) in reversed(list(enumerate(self.operations))):
            low = self.inputs + 2 * number
            if targets := [target for target in (low, low + 1) if target in reaches]:
                if operation == EXCHANGE and len(targets) == 1:
                    operation = LOWEST if targets[0] == low else HIGHEST
                reach = max(reaches[target] for target in targets)
                ending = {operand for operand, _ in operands if operand >= self.inputs and operand not in reaches}
                for operand, shift in operands:
                    reaches[operand] = max(reaches.get(operand, 0), reach + shift)
                kept.append((operation, count, reach, targets, operands, ending))

        places, fresh = {input: input for input in range(self.inputs)}, itertools.count(self.inputs)
        free: list[int] = []
        instructions = []
        for operation, count, reach, targets, operands, ending in reversed(kept):
            is_slide = operation in (SLIDING_LOWEST, SLIDING_HIGHEST)
            freed = [places[operand] for operand in ending]
            free += [] if is_slide else freed
            places.update((target, free.pop() if free and target != row else next(fresh)) for target in targets)
            free += freed if is_slide else []
            rows, shifts = zip(*([*operands] * MOST_OPERANDS)[:MOST_OPERANDS], strict=True)
            instructions.append([operation, count, reach, *map(places.get, (targets[0], targets[-1], *rows)), *shifts])
        return np.array(instructions, np.int64), places[row] - self.inputs


def _shifted(wires: Sequence[Wire], pixels: int) -> Wires:
    return [(row, shift + pixels) for row, shift in wires]


def _runs(footprint: np.ndarray, combine: Callable[[list[Wires]], Wires]) -> Iterator[tuple[Wires, int, int]]:
    """Yield the combined rows, the start and the length of each run of equal columns. Each builds on a smaller one."""
    width = footprint.shape[1]
    starts = [0, *(np.flatnonzero((footprint[:, 1:] != footprint[:, :-1]).any(axis=0)) + 1).tolist()]
    columns = [frozenset(np.flatnonzero(footprint[:, start]).tolist()) for start in starts]
    combined: dict[frozenset[int], Wires] = {frozenset(): []}
    for column, start, stop in sorted(
        zip(columns, starts, [*starts[1:], width], strict=True), key=lambda run: len(run[0])
    ):
        if column not in combined:
            within = next(other for other in reversed(combined) if other <= column)
            combined[column] = combine([combined[within], *([(row, 0)] for row in sorted(column - within))])
        if column:
            yield combined[column], start, stop - start


def _extreme(builder: _Builder, footprint: np.ndarray, is_highest: bool, lanes: int) -> Wire:
    operation = HIGHEST if is_highest else LOWEST
    widened: dict[tuple[Wire, int], Wire] = {}

    def covering(wire: Wire, length: int) -> Wires:
        """A few wires that together see `length` pixels. They may overlap."""
        if length >= _SHORTEST_SLIDE * max(lanes, 16):
            block, count = widen(wire, lanes), length // lanes
            # The second operand says how far the slide reads.
            ends = [block, *_shifted([block], (count - 1) * lanes)]
            slide = builder.add(SLIDING_HIGHEST if is_highest else SLIDING_LOWEST, ends, count)
            return [slide, *_shifted([block], length - lanes)]
        part = 1
        while part * MOST_OPERANDS < length:
            part *= MOST_OPERANDS
        row, shift = widen(wire, part)
        return [(row, shift + min(start, length - part)) for start in range(0, length, part)]

    def widen(wire: Wire, length: int) -> Wire:
        if (wire, length) not in widened:
            widened[wire, length] = wire if length == 1 else builder.pick(operation, covering(wire, length))
        return widened[wire, length]

    found: Wires = []
    for (wire,), start, length in _runs(footprint, lambda runs: [builder.pick(operation, [*itertools.chain(*runs)])]):
        found += _shifted(covering(wire, length), start)
        if len(found) > MOST_OPERANDS:
            # Taking them in early frees their slots.
            kept = (len(found) - 1) % (MOST_OPERANDS - 1)
            found = [builder.pick(operation, found[: len(found) - kept]), *found[len(found) - kept :]]
    return builder.pick(operation, found)


def _rank(builder: _Builder, footprint: np.ndarray, rank: int) -> Wire:
    doubled: dict[tuple[Wire, int], Wires] = {}

    def side_by_side(column: Wires, length: int) -> Wires:
        """So many columns sorted together, a power of two."""
        if length > 1 and (column[0], length) not in doubled:
            half = side_by_side(column, length // 2)
            doubled[column[0], length] = builder.merge(half, _shifted(half, length // 2))
        return doubled[column[0], length] if length > 1 else column

    parts: list[Wires] = []
    for column, start, length in _runs(footprint, lambda runs: builder.merge_down_to(1, runs)[0]):
        # The last step needs no merge, so two halves are cheaper than the whole.
        part = 1 << (max(min(length, int(footprint.sum()) * 3 // (4 * len(column))), 1).bit_length() - 1)
        while length:
            if part <= length:
                parts.append(_shifted(side_by_side(column, part), start))
                start, length = start + part, length - part
            else:
                part //= 2
    first, second, *_ = [*builder.merge_down_to(2, parts), []]
    return builder.select(rank, first, second)


def program(footprint: np.ndarray, rank: int, lanes: int) -> Program:
    """For a footprint whose rows are those of the kernel's table. A `rank` of -1 is the highest."""
    return _program(footprint.tobytes(), len(footprint), rank, lanes)


@capped_cache(8 << 20)
def _program(elements: bytes, height: int, rank: int, lanes: int) -> Program:
    footprint, builder = np.frombuffer(elements, bool).reshape(height, -1), _Builder(height)
    result = _rank(builder, footprint, rank) if rank > 0 else _extreme(builder, footprint, rank < 0, lanes)
    return Program(*builder.finish(result), is_highest=rank < 0, reports_nan=rank > 0)
