"""Model files: safetensors, with the architecture and the optimiser's settings as JSON in the metadata."""

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT32, FLOAT64, check_real
from fastconv._core.files import draft_of
from fastconv._core.geometry import whole_number
from fastconv.nn._attributes import joined
from fastconv.nn._batches import InputFormat
from fastconv.nn._descriptions import MOST_LAYERS, build, describe
from fastconv.nn.layer import Layer
from fastconv.nn.optimizers import SGD, Adam, AdamW, CosineDecay, LearningRate, Optimizer

FORMAT = 1
#: A file's tensors may be as large as the memory allows.
MOST_HEADER_BYTES = 16 << 20

PathLike = str | os.PathLike[str]
_OPTIMIZERS = {kind.__name__: kind for kind in (SGD, Adam, AdamW)}
# No layer's name is empty, so no key of a model starts with a dot.
_MOMENTS = ".optimizer."


def _storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A schedule becomes its arguments, or None if it is a function of the user's."""
    lr = settings.get("lr")
    if not callable(lr):
        return dict(settings)
    return {**settings, "lr": dataclasses.asdict(lr) if type(lr) is CosineDecay else None}


def _describe_optimizer(optimizer: Optimizer, model: Layer) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    if type(optimizer) not in _OPTIMIZERS.values():
        raise TypeError(f"only {', '.join(_OPTIMIZERS)} can be saved, got {type(optimizer).__name__}")
    names = {parameter: name for name, parameter in model.named_parameters().items()}
    if not all(parameter in names for parameter in optimizer.params):
        raise ValueError("the optimiser has parameters that are not the model's")
    keys = [names[parameter] for parameter in optimizer.params]
    arguments, groups = _storable(optimizer._defaults), [_storable(group.maps[0]) for group in optimizer.param_groups]
    if len(groups) > 1 or len(groups[0]) > 1:
        arguments["params"] = [{**group, "params": [names[each] for each in group["params"]]} for group in groups]
    description = {
        "type": type(optimizer).__name__,
        "arguments": arguments,
        "steps": optimizer.steps,
        "updates": dict(zip(keys, optimizer._updates, strict=True)),
    }
    moments = zip(keys, optimizer._moments, strict=True)
    return description, {f"{_MOMENTS}{key}.{order}": array for key, each in moments for order, array in enumerate(each)}


def _checked_names(names: Any) -> list[str]:
    if isinstance(names, str | set | Mapping) or not isinstance(names, Iterable):
        raise TypeError(f"class_names must be a list with a name for each class, got {names!r:.60}")
    return list(map(str, names))


def notes_of(model: Layer) -> dict[str, Any]:
    """What a file says of a model's classes and input, as far as they are known."""
    notes: dict[str, Any] = {}
    if model.class_names is not None:
        notes["class_names"] = _checked_names(model.class_names)
    if isinstance(model.input_format, InputFormat):
        notes["input_format"] = dataclasses.asdict(model.input_format)
    return notes


def read_notes(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The model's attributes, from what `notes_of` gave, with each value as JSON."""
    readers = {"class_names": _checked_names, "input_format": lambda fields: InputFormat(**fields)}
    return {name: read(json.loads(metadata[name])) for name, read in readers.items() if name in metadata}


def _contents(model: Layer, optimizer: Optimizer | None) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    if not isinstance(model, Layer):
        raise TypeError(f"the model comes first and the path second, got {type(model).__name__} as the model")
    if sum(1 for _ in model.named_layers()) > MOST_LAYERS:
        raise ValueError(f"a model file holds at most {MOST_LAYERS} layers")
    state = {key: np.asarray(array) for key, array in model._state().items()}
    for key, array in state.items():
        check_real(array.dtype, key)
    tensors = {key: np.asarray(array, array.dtype.newbyteorder("="), order="C") for key, array in state.items()}
    described = describe(model) | notes_of(model)
    if optimizer is not None:
        described["optimizer"], moments = _describe_optimizer(optimizer, model)
        tensors.update(moments)
    metadata = {name: json.dumps(value, default=np.generic.item) for name, value in described.items()}
    if len(json.dumps(metadata)) + sum(len(json.dumps(key)) + 150 for key in tensors) > MOST_HEADER_BYTES:
        raise ValueError(f"a model file's description takes at most {MOST_HEADER_BYTES >> 20} MiB")
    try:
        build(metadata, _without_moments(tensors), [type(layer) for _, layer in model.named_layers()])
    except Exception as error:  # A user's constructor may raise anything.
        raise ValueError(f"the model cannot be saved, since its file would not load: {error}") from error
    return tensors, {"fastconv_format": str(FORMAT), **metadata}


def _checksum(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> str:
    total = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for key in sorted(tensors):
        total = zlib.crc32(tensors[key].data, zlib.crc32(key.encode(), total))
    return f"{total:08x}"


def destination(path: PathLike) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {os.fspath(path)}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {os.fspath(path)}: it is a folder or a device")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise PermissionError(f"cannot save to {os.fspath(path)}: it is read-only")
    return target


def check_savable(model: Layer, path: PathLike, optimizer: Optimizer) -> None:
    """Raise now what `save` would raise after an epoch."""
    _contents(model, optimizer)
    destination(path)


def save(model: Layer, path: PathLike, optimizer: Optimizer | None = None) -> None:
    """Write a model, and perhaps its optimiser, to a safetensors file.

    The file is replaced in one step: whenever the process dies, `path` holds the old model or the new one.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    tensors, metadata = _contents(model, optimizer)
    metadata["checksum"] = _checksum(tensors, metadata)
    with draft_of(destination(path)) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot save to {os.fspath(path)}: {error}") from error


def _read(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    from safetensors import SafetensorError, safe_open

    with open(path, "rb") as file:
        start = file.read(9)
    if start[8:] != b"{":
        raise ValueError(f"{os.fspath(path)} is not a safetensors file")
    if int.from_bytes(start[:8], "little") > MOST_HEADER_BYTES:
        raise ValueError(f"{os.fspath(path)} claims a description of more than {MOST_HEADER_BYTES >> 20} MiB")
    try:
        with safe_open(path, "numpy") as opened:
            keys = opened.keys()
            return {key: opened.get_tensor(key) for key in keys}, opened.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{os.fspath(path)} is cut short or damaged: {error}") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{os.fspath(path)} holds a dtype that NumPy lacks; save it as float32 ({error})") from error


def _without_moments(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {key: array for key, array in tensors.items() if not key.startswith(_MOMENTS)}


def read_weights(path: PathLike) -> dict[str, np.ndarray]:
    """Return the arrays of any safetensors file, such as PyTorch's, for `load_state_dict`."""
    return _without_moments(_read(path)[0])


@contextlib.contextmanager
def _model_file(path: PathLike) -> Iterator[tuple[dict[str, np.ndarray], dict[str, str]]]:
    """Read a model file. Whatever goes wrong in making sense of it is reported as the file's fault."""
    (tensors, metadata), name = _read(path), os.fspath(path)
    version = metadata.get("fastconv_format")
    if version is None:
        raise ValueError(
            f"{name} holds weights but no fastconv model; "
            "build the model, and call model.load_state_dict(nn.read_weights(path))"
        )
    if version != str(FORMAT):
        raise ValueError(f"{name} has format {version:.20}, and this fastconv reads format {FORMAT}; upgrade fastconv")
    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise ValueError(f"{name} is damaged: its contents do not match its checksum")
    try:
        yield tensors, metadata
    except (json.JSONDecodeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"cannot load {name}: its description is damaged ({error!r:.200})") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot load {name}: {error!s:.500}") from error


def _retyped(array: np.ndarray, saved: np.ndarray | None) -> np.ndarray:
    """An array for the saved values, in their precision."""
    return array if saved is None or saved.dtype not in (FLOAT32, FLOAT64) else np.empty_like(saved)


def load(path: PathLike, custom_layers: Iterable[type[Layer]] = ()) -> Any:
    """Read a model that `save` wrote. No code from the file is run.

    Parameters
    ----------
    custom_layers : classes
        Those of your own layers that the model has.

    Raises
    ------
    ValueError
        If the file is cut short, damaged, of another kind, or from a newer fastconv.
    """
    custom_layers = list(custom_layers)
    with _model_file(path) as (tensors, metadata):
        state = _without_moments(tensors)
        model = build(metadata, state, custom_layers)
        # A parameter that a file of 0.1.0 lacks gets the precision of the others.
        dtype = FLOAT64 if any(array.dtype == FLOAT64 for array in state.values()) else FLOAT32
        for name, layer in model.named_layers():
            for key, parameter in layer._own_parameters().items():
                saved = state.get(joined(name, key))
                parameter._data = parameter._data.astype(dtype) if saved is None else _retyped(parameter._data, saved)
            for key in layer.buffer_names:
                object.__setattr__(layer, key, _retyped(getattr(layer, key), state.get(joined(name, key))))
        model.load_state_dict(state, strict=False)
        vars(model).update(read_notes(metadata))
    return model


def _restore_rate(settings: dict[str, Any], given: LearningRate | None) -> None:
    lr = settings["lr"] if given is None else given
    if lr is None:
        raise ValueError("its learning rate was a function, which a file cannot hold; pass it again as lr=")
    settings["lr"] = CosineDecay(**lr) if isinstance(lr, dict) else lr


def load_optimizer(path: PathLike, model: Layer, lr: LearningRate | Sequence[LearningRate] | None = None) -> Optimizer:
    """Read the optimiser that was saved with a model, to go on training `model`, which `load` gave.

    Parameters
    ----------
    lr : float or callable, or one for each parameter group, optional
        Replaces the saved one. A file holds a number or a `CosineDecay`; any other schedule must be passed again.
    """
    parameters = model.named_parameters()
    with _model_file(path) as (tensors, metadata):
        if "optimizer" not in metadata:
            raise ValueError("it was saved without an optimiser")
        description = json.loads(metadata["optimizer"])
        arguments, updates = description["arguments"], description["updates"]
        if not updates.keys() <= parameters.keys():
            raise ValueError(f"the model has no parameter {min(updates.keys() - parameters.keys())}")
        groups = arguments.pop("params", [{"params": list(updates)}])
        if [key for group in groups for key in group["params"]] != list(updates):
            raise ValueError("its optimiser's groups do not list the optimiser's parameters")
        if isinstance(lr, Sequence) and len(lr) != len(groups):
            raise ValueError(f"lr must have a rate for each of its {len(groups)} parameter groups, got {len(lr)}")
        _restore_rate(arguments, lr[0] if isinstance(lr, Sequence) else lr)
        for index, group in enumerate(groups):
            group["params"] = [parameters[key] for key in group["params"]]
            if isinstance(lr, Sequence):
                group["lr"] = lr[index]
            elif "lr" in group:
                if group["lr"] is None:
                    raise ValueError(
                        "a group's learning rate was a function; pass lr= as a list, with one for each group"
                    )
                _restore_rate(group, None)
        optimizer = _OPTIMIZERS[description["type"]](groups, **arguments)
        counts = [optimizer._moment_count(group) for group in optimizer.param_groups for _ in group["params"]]
        optimizer.steps = whole_number(description["steps"], "steps", 0)
        for index, (key, count) in enumerate(updates.items()):
            optimizer._updates[index], values = whole_number(count, "updates", 0), parameters[key].data
            # Momentum that was switched on since the last step has no moment yet.
            for order in range(counts[index] if f"{_MOMENTS}{key}.0" in tensors else 0):
                moment = tensors[f"{_MOMENTS}{key}.{order}"]
                if moment.shape != (values.size,):
                    raise ValueError(f"its moments of {key} do not fit the model's {values.size} values")
                optimizer._moments[index].append(moment.astype(values.dtype))
    return optimizer
