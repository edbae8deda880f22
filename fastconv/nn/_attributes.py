"""What a layer's attributes hold, and which assignments to those of a built-in layer can be honoured."""

import difflib
import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fastconv.nn._context import setting
from fastconv.nn.parameter import Parameter, fitting

if TYPE_CHECKING:
    from fastconv.nn.layer import Layer

#: Names that mean something on some layer, here or in other libraries. On any other layer they are a mistake.
SETTINGS = {"requires_grad", "trainable", "return_indices", "recompute_scale_factor", "antialias", "dtype"}
_COLLECTIONS = (list, tuple, dict)
_MOST_NESTING = 4


def _items(name: str, value: Any, kind: type, depth: int) -> Iterator[tuple[str, Any]]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, kind):
            yield f"{name}.{key}", item
        elif isinstance(item, _COLLECTIONS) and depth < _MOST_NESTING:
            yield from _items(f"{name}.{key}", item, kind, depth + 1)


def members(attributes: dict[str, Any], kind: type) -> dict[str, Any]:
    """The layers or parameters among some attributes, and in their lists, tuples and dicts."""
    found, indirect = {}, set()
    for name, value in attributes.items():
        if isinstance(value, kind):
            found[name] = value
        elif isinstance(value, _COLLECTIONS) and name not in ("_pending", "_request"):
            for key, item in _items(name, value, kind, 1):
                found[key] = item
                if isinstance(value, dict) or key.count(".") > 1 or kind is Parameter:
                    indirect.add(key)
    # A lookup table or a cache may mention again what the layer holds anyway.
    seen = {id(item) for key, item in found.items() if key not in indirect} if indirect else set()
    for key in [key for key in found if key in indirect]:
        if id(found[key]) in seen:
            del found[key]
        else:
            seen.add(id(found[key]))
    return found


def put_member(layer: "Layer", name: str, member: object) -> None:
    """Replace or add what `members` would list under this name, or with None remove it."""
    _with_item(vars(layer), name.split("."), member)


def _with_item(collection: Any, keys: list[str], item: Any) -> Any:
    if isinstance(collection, tuple):
        return tuple(_with_item(list(collection), keys, item))
    is_dict = isinstance(collection, dict)
    key = next((key for key in collection if str(key) == keys[0]), keys[0]) if is_dict else int(keys[0])
    if keys[1:]:
        collection[key] = _with_item(collection[key], keys[1:], item)
    elif item is None:
        del collection[key]
    elif not is_dict and key == len(collection):
        collection.append(item)
    else:
        collection[key] = item
    return collection


def joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("fastconv.nn.")


def built_in_base(layer: "Layer") -> Any:
    return next(filter(is_built_in, type(layer).__mro__))


def arguments_of(layer: "Layer", kind: type) -> dict[str, Any]:
    """The arguments of a class's constructor, read from the layer's attributes of the same names."""
    found = {name: getattr(layer, name) for name in inspect.signature(kind).parameters}
    if isinstance(found.get("bias", False), Parameter | None):
        found["bias"] = found["bias"] is not None
    return found


def refuse_misplaced(layer: "Layer", name: str) -> None:
    """Refuse a new attribute of a built-in layer that looks like a setting, since nothing would read it."""
    if hasattr(type(layer), name) or difflib.get_close_matches(name, SETTINGS, 1, 0.85):
        hint = "; set requires_grad" if name == "trainable" else ""
        raise AttributeError(f"{type(layer).__name__} has no setting {name}, so it would have no effect{hint}")


def _remade(layer: "Layer", **changes: object) -> "Layer":
    """A new layer of the built-in kind, whose constructor checks the arguments. Its weights take no memory."""
    kind = built_in_base(layer)
    with setting(budget=sys.maxsize):
        return kind(**{**arguments_of(layer, kind), **changes})


def _shapes(layer: "Layer") -> dict[str, tuple[int, ...]]:
    return {key: array.shape for key, array in layer._state().items()}


def reassign(layer: "Layer", name: str, value: Any) -> bool:
    """Change an attribute that a built-in constructor made, or refuse to. Returns False for any other attribute."""
    kind, attributes = built_in_base(layer), vars(layer)
    declared, label = inspect.signature(kind).parameters, f"{name} of {type(layer).__name__}"
    if name in kind._arrays and isinstance(attributes[name], Parameter | np.ndarray | None):
        _reassign_array(layer, name, value, label)
    elif name in declared and declared.keys() <= attributes.keys():
        others = {"size": "scale_factor", "scale_factor": "size"}
        changes = {name: value, **({others[name]: None} if name in others and value is not None else {})}
        try:
            remade = _remade(layer, **changes)
        except (ValueError, TypeError) as error:
            raise type(error)(f"{label} cannot be set to {value!r:.60}: {error}") from None
        if _shapes(remade) != _shapes(_remade(layer)):
            hint = ", or call eval() to hold its statistics" if name == "track_running_stats" else ""
            raise AttributeError(f"{label} decides which arrays it has, so it cannot change; make a new layer{hint}")
        attributes.update({key: getattr(remade, key) for key in changes})
    elif name in kind._fixed and not np.array_equal(value, attributes[name]):
        raise AttributeError(f"{label} cannot be changed")
    else:
        return False
    return True


def _reassign_array(layer: "Layer", name: str, value: object, label: str) -> None:
    kind, old = built_in_base(layer), vars(layer)[name]
    is_optional = name in inspect.signature(kind).parameters
    if value is None and is_optional:
        vars(layer)[name] = None
        return
    expected = getattr(_remade(layer, **{name: True}), name) if is_optional and old is None else old
    if value is None or expected is None:
        raise AttributeError(f"{label} cannot be added or removed; make a new layer")
    if isinstance(value, Parameter) and isinstance(expected, Parameter):
        if value.shape != expected.shape:
            raise ValueError(f"{label} must have shape {expected.shape}, got shape {value.shape}; make a new layer")
        vars(layer)[name] = value
    elif old is None:
        vars(layer)[name] = Parameter(fitting(value, expected.data, label), dtype=vars(layer)["weight"].data.dtype)
    else:
        array = old.data if isinstance(old, Parameter) else old
        array[...] = fitting(value, array, label)
