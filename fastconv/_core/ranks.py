"""Makes the 1-D and 3-D forms of a public function from its 2-D form."""

from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

from fastconv._core.runtime import replayed

_Function = TypeVar("_Function", bound=Callable[..., object])

RANK = 2  # as the 2-D forms see it


def in_rank(function: _Function, rank: int, doc: str) -> _Function:
    """A copy that sees `RANK` as `rank`, with the same signature and its own name. It sees no later globals."""
    original = cast(FunctionType, function)
    name = original.__name__.replace("2d", f"{rank}d")
    code = original.__code__.replace(co_name=name, co_qualname=name)
    scope = original.__globals__ | {"RANK": rank}
    del scope["__name__"]  # PyTorch's compiler would look `RANK` up in the module of that name
    copy = FunctionType(code, scope, name, original.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = original.__kwdefaults__, original.__annotations__
    copy.__module__, copy.__doc__ = original.__module__, doc
    return cast(_Function, copy)


def other_ranks(function: _Function) -> tuple[_Function, _Function]:
    """The 1-D and 3-D forms of a `replayed` function."""
    original, copies = vars(function)["__wrapped__"], []
    for rank, axes in ((1, "length"), (3, "depth, height, width")):
        doc = f"`{original.__name__}`, which describes the arguments, for (batch, channels, {axes})."
        copies.append(cast(_Function, replayed(in_rank(original, rank, doc))))
    return copies[0], copies[1]
