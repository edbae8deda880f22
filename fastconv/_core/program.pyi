from collections.abc import Callable, Iterable
from typing import Any

class Work:
    threads: int
    def __call__(self) -> None: ...

class Program:
    parts: list[Work]
    threads: int
    def __init__(self, parts: Iterable[Work]) -> None: ...
    def __call__(self) -> None: ...

def joined(calls: Iterable[Callable[[], Any]]) -> list[Callable[[], Any]]: ...
