"""What a network keeps between calls: plans, and a block of memory for each caller."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from fastconv._core.caches import ForkSafeLock
from fastconv.graph.memory import Activations, allocations
from fastconv.graph.plans import Plan
from fastconv.graph.stages import Stage

_MOST_PLANS, _MOST_QUICK_PLANS = 64, 12  # of each stage
_MOST_COUNTED_KEYS = 256
_MOST_SPARE_BYTES = 64 << 20


class PlanCache:
    """The arrays that are `exempt` do not count. Callers read `plans` without the lock."""

    def __init__(self, exempt: Iterable[np.ndarray]) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self._idle: list[Activations] = []
        self._lock = ForkSafeLock()
        # How many plans keep each of their `allocations` alive, and the bytes of those and of the plans.
        self._users = collections.Counter(allocations(exempt).keys())
        self._exempt = set(self._users)
        self._nbytes = 0
        self._uses: dict[int, int] = {}
        self._passing: dict[Stage, Hashable] = {}

    def count_use(self, key: Hashable) -> int:
        """How often a key has come lately, whether or not its plan was kept."""
        if len(self._uses) > _MOST_COUNTED_KEYS:
            self._uses = {}
        count = self._uses[hash(key)] = self._uses.get(hash(key), 0) + 1
        return count

    def borrow(self, nbytes: int, may_grow: bool = False) -> tuple[Activations, bool]:
        """A block that no other caller is using, and whether it takes more memory than before."""
        # A new block needs fresh pages, and plans must be bound to it again, so it gets room to grow.
        spare_bytes = max(min(3 * nbytes, _MOST_SPARE_BYTES), nbytes // 2)
        try:
            block = self._idle.pop()
        except IndexError:
            return Activations(nbytes, min(spare_bytes, _MOST_SPARE_BYTES) * may_grow), True
        if nbytes <= block.nbytes:
            return block, False
        if nbytes > block.memory.nbytes:
            return Activations(nbytes, spare_bytes), True
        block.nbytes = nbytes
        return block, True

    def give_back(self, block: Activations) -> None:
        self._idle.append(block)

    def keep(self, key: Hashable, plan: Plan, is_passing: bool = False) -> bool:
        """A plan that `is_passing` stays only until its stage gets another.

        Returns False if it merely took the place of such a plan. Then its arrays are not counted.
        """
        with self._lock:
            if self.plans.get(key) is plan:
                return True
            self._drop(key)
            is_counted = not (is_passing and plan.stage in self._passing)
            self._drop(self._passing.get(plan.stage))
            if is_passing:
                self._passing[plan.stage] = key
            if is_counted:
                plan.count_allocations()
            self.plans[key] = plan
            users = self._users
            self._nbytes += plan.nbytes + sum(size for place, size in plan.allocations.items() if place not in users)
            users.update(plan.allocations.keys())
            return is_counted

    def _drop(self, key: Hashable) -> None:
        if plan := self.plans.pop(key, None):
            if self._passing.get(plan.stage) == key:
                del self._passing[plan.stage]
            self._nbytes -= plan.nbytes
            for place, size in plan.allocations.items():
                self._users[place] -= 1
                if self._users[place] <= 0:
                    del self._users[place]
                    self._nbytes -= size

    def trim(self, most_bytes: int, stages: list[Stage]) -> None:
        """Keep the blocks and then the newest plans that fit. The latest of these stages stay, with their weights."""
        with self._lock:
            by_age = sorted(self.plans.items(), key=lambda item: item[1].last_use)
            latest = list({plan.stage: plan for _, plan in by_age if plan.stage in stages}.values())
            in_use: dict[Any, int] = {}
            for plan in latest:
                in_use.update(plan.allocations)
            room = most_bytes + sum(in_use[place] for place in in_use.keys() - self._exempt)
            blocks = self._idle.copy()
            while blocks and sum(block.nbytes for block in blocks) + sum(plan.nbytes for plan in latest) > most_bytes:
                del blocks[0], self._idle[:1]
            room -= sum(block.nbytes for block in blocks)
            cheap = [(key, plan) for key, plan in by_age if plan.is_quick and not plan.arena.asked_bytes]
            for key, plan in cheap[: -_MOST_QUICK_PLANS * len(latest)]:
                if plan not in latest:
                    self._drop(key)
            for key, plan in by_age:
                if self._nbytes <= room and len(self.plans) <= _MOST_PLANS * len(latest):
                    break
                if plan not in latest:
                    self._drop(key)
