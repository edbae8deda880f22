"""What a config.json in timm's layout says about a network and its pictures. Each option is honoured or refused."""

import json
import re
import warnings
from collections.abc import Callable, Collection
from typing import Any

from fastconv import nn

ACTIVATIONS: dict[str, Callable[[], nn.Layer]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}
_MOST_BLOCKS = 256  # in a stage; timm's deepest has 36

# Arguments of timm's ResNet, and the values of each that give the network of `fastconv.models`.
_FIXED_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "global_pool": ("avg", "fast", "fastavg"),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "channels": ([64, 128, 256, 512],),
    "cardinality": (1,),
    "base_width": (64,),
    "stem_width": (64,),
    "stem_type": ("",),
    "replace_stem_pool": (False,),
    "block_reduce_first": (1,),
    "down_kernel_size": (1,),
    "avg_down": (False,),
    "block_args": ({},),
    "zero_init_last": (True, False),  # only for random weights
}
_FIXED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "label_offset": (0,),
    "custom_load": (False,),
    "fixed_input_size": (False,),
    "hf_hub_filename": ("model.safetensors", "pytorch_model.bin"),
    "first_conv": ("conv1", ["conv1"]),
    "classifier": ("fc", ["fc"]),
}
_SETTINGS = (
    *("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std"),
    *("num_classes", "global_pool", "labels", "label_names", "label_descriptions", "id2label"),
)
# These change nothing that timm computes by default.
_NOTES = (
    *("architecture", "num_features", "label2id", "tag", "source", "url", "file", "hf_hub_id", "state_dict"),
    *("test_input_size", "test_crop_pct", "min_input_size", "pool_size", "test_pool_size"),
    *("license", "description", "origin_url", "paper_name", "paper_ids", "notes"),
)


def _is_number(value: Any, smallest: float, largest: float, kinds: tuple[type, ...] = (int, float)) -> bool:
    return type(value) in kinds and smallest <= value <= largest


class Config:
    """`arguments` are those of timm's ResNet, and `settings` its "pretrained_cfg". A null is no entry."""

    def __init__(self, entries: dict[str, Any], source: str) -> None:
        self.source = source
        entries = self._object(entries, "config.json")
        # timm has called the same networks gluon_resnet50_v1b and so on. A tag follows the dot.
        name = str(entries.get("architecture")).partition(".")[0]
        self.architecture = re.sub(r"^(?:tv|ssl|swsl)_(resnet\d+)$|^gluon_(resnet\d+)_v1b$", r"\1\2", name)
        self.arguments = self._object(entries.pop("model_args", {}), "model_args")
        # An older file is flat. In a newer one, a few outer entries overrule the settings, and the rest are notes.
        self.settings = entries
        if "pretrained_cfg" in entries:
            outer = ("num_classes", "global_pool", "label_names", "label_descriptions", "id2label")
            self.settings = self._object(entries["pretrained_cfg"], "pretrained_cfg")
            self.settings |= {key: entries[key] for key in outer if key in entries}
        for key in ("num_classes", "global_pool"):
            if key in self.settings:
                self.arguments.setdefault(key, self.settings[key])

    def _object(self, value: Any, key: str) -> dict[str, Any]:
        self.require(isinstance(value, dict), key, value, "an object")
        return {name: item for name, item in value.items() if item is not None}

    def require(self, condition: bool, key: str, value: object, wanted: str) -> None:
        if not condition:
            found = f'"{key:.80}": {json.dumps(value):.80}'
            raise ValueError(f"config.json of {self.source} has {found}, and fastconv takes {wanted}")

    def _choice(self, key: str, value: object, choices: Collection[Any]) -> Any:
        self.require(value in tuple(choices), key, value, " or ".join(map(json.dumps, choices)))
        return value

    def _check_rest(self, entries: dict[str, Any], fixed: dict[str, tuple[Any, ...]]) -> None:
        for key, value in entries.items():
            self.require(key in fixed, key, value, "no such option")
            self._choice(key, value, fixed[key])

    def resnet_options(self) -> dict[str, Any]:
        """The keywords of `models._resnet`."""
        rest = {key: value for key, value in self.settings.items() if key not in _SETTINGS + _NOTES}
        self._check_rest(rest, _FIXED_SETTINGS)
        rest = {key: value for key, value in self.arguments.items() if key not in ("num_classes", "in_chans")}
        options = {
            "channels": self.input_size()[0],
            "output_stride": self._choice("output_stride", rest.pop("output_stride", 32), (8, 16, 32)),
            "activation": ACTIVATIONS[self._choice("act_layer", rest.pop("act_layer", "relu"), ACTIVATIONS)],
            "dropout": rest.pop("drop_rate", 0),
        }
        self.require(_is_number(options["dropout"], 0, 1), "drop_rate", options["dropout"], "a number from 0 to 1")
        if "layers" in rest:
            options["depths"] = self._whole_numbers("layers", rest.pop("layers"), 4, _MOST_BLOCKS)
        for key in ("drop_path_rate", "drop_block_rate"):
            if rest.pop(key, 0):  # Predictions do not depend on it, so a refusal would help nobody.
                warnings.warn(f'fastconv predicts as {self.source} does, but trains without its "{key}"', stacklevel=4)
        self._check_rest(rest, _FIXED_ARGUMENTS)
        return options

    def _whole_numbers(self, key: str, values: Any, count: int, largest: int) -> list[int]:
        fits = isinstance(values, list) and len(values) == count
        fits = fits and all(_is_number(value, 1, largest, (int,)) for value in values)
        self.require(fits, key, values, f"{count} whole numbers from 1 to {largest}")
        return values

    def check_classes(self, count: int) -> None:
        """Hold the declared number of classes against that of the weights, where 0 means no last layer."""
        declared = self.arguments.get("num_classes", count)
        self.require(declared != 0 or "num_classes" not in self.arguments, "num_classes", 0, "only classifiers")
        self.require(not count or declared == count, "num_classes", declared, f"only the {count} of its weights")

    def input_size(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        size = self._whole_numbers("input_size", self.settings.get("input_size", [3, 224, 224]), 3, 1 << 16)
        channels = self.arguments.get("in_chans", size[0])
        self.require(_is_number(channels, 1, 1 << 16, (int,)), "in_chans", channels, "a whole number from 1 to 65536")
        return channels, size[1], size[2]

    def crop_pct(self) -> float:
        share = self.settings.get("crop_pct") or 0.875
        self.require(_is_number(share, 0.01, 100), "crop_pct", share, "a number from 0.01 to 100")
        return share

    def crop_mode(self) -> str:
        return self._choice("crop_mode", self.settings.get("crop_mode") or "center", ("center", "squash", "border"))

    def interpolation(self) -> str:
        filters = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
        return self._choice("interpolation", self.settings.get("interpolation") or "bicubic", filters)

    def per_channel(self, key: str, default: tuple[float, ...]) -> list[float]:
        """The "mean" or the "std"."""
        values, channels = self.settings.get(key) or list(default), self.input_size()[0]
        fits = isinstance(values, list) and len(values) in (1, channels)
        fits = fits and all(_is_number(value, -1e30, 1e30) and (value or key == "mean") for value in values)
        self.require(fits, key, values, f'one number or one for each of {channels} channels, and no "std" of 0')
        return values * (channels // len(values))

    def class_names(self, count: int) -> dict[int, str]:
        """The classes that have a name, each with its description if there is one, or else the name."""
        key = next((key for key in ("label_names", "labels", "id2label") if self.settings.get(key)), None)
        if key is None:
            return {}
        names = self.settings[key]
        if isinstance(names, list) and len(names) == count:
            names = {str(label): name for label, name in enumerate(names)}
        fits = isinstance(names, dict) and names.keys() <= set(map(str, range(count)))
        fits = fits and all(type(name) in (str, int) for name in names.values())
        self.require(fits, key, names, f"names for the model's {count} classes")
        descriptions = self._object(self.settings.get("label_descriptions", {}), "label_descriptions")
        return {int(label): str(descriptions.get(str(name), name)) for label, name in names.items()}
