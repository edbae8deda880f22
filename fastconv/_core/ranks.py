"""Makes the 1-D and 3-D forms of a public function from its 2-D form."""

from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

from fastconv._core.runtime import replayed

_Function = TypeVar("_Function", bound=Callable[..., object])

RANK = 2  # as the 2-D forms see it


def other_ranks(function: _Function) -> tuple[_Function, _Function]:
    """Copies of a `replayed` function that see `RANK` as 1 and as 3, with the same signature and their own names."""
    original, copies = cast(FunctionType, vars(function)["__wrapped__"]), []
    for rank, axes in ((1, "length"), (3, "depth, height, width")):
        name = original.__name__.replace("2d", f"{rank}d")
        code = original.__code__.replace(co_name=name, co_qualname=name)
        copy = FunctionType(code, original.__globals__ | {"RANK": rank}, name, original.__defaults__)
        copy.__kwdefaults__, copy.__annotations__ = original.__kwdefaults__, original.__annotations__
        copy.__doc__ = f"`{original.__name__}`, which describes the arguments, for (batch, channels, {axes})."
        copies.append(cast(_Function, replayed(copy)))
    return copies[0], copies[1]
