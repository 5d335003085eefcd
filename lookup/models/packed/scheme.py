"""What a config says about its quantized weights, beyond what their tensors show."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp4": "MXFP4"}
_NAMES |= {"compressed-tensors": "compressed-tensors", "modelopt": "ModelOpt", "auto-round": "AutoRound"}
_FORMATS = {"dense", "mixed-precision", "mxfp8-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"}
_FORMATS |= {f"{kind}-quantized" for kind in ("int", "float", "naive", "pack")}
# AutoRound's packing formats, as the layout of their integers. Its formats of floats are known by their tensors.
_AUTO_ROUND_LAYOUTS = {
    "auto": "gptq",
    "auto_gptq": "gptq",
    "gptq": "gptq",
    "auto_round": "gptq_v2",
    "gptqmodel": "gptq_v2",
    "exllamav2": "gptq_v2",
    "tritonv2": "gptq_v2",
    "auto_awq": "awq",
    "awq": "awq",
}
_AUTO_ROUND_FLOATS = re.compile(r"llm_compressor|fp8(_static)?|(mx|nv)_?fp[48]?|fake")
_ROTATIONS = ("transform_config", "rotation", "rotation_config", "spinquant_config", "hadamard_config")


@dataclass(frozen=True)
class Scheme:
    """A `quantization_config`."""

    settings: Mapping[str, Any]

    @property
    def method(self) -> str:
        method = self.text("quant_method", "modelopt" if "producer" in self.settings else "unnamed")
        return "auto-round" if method in ("auto_round", "intel/auto-round") else method

    @property
    def name(self) -> str:
        return _NAMES.get(self.method, self.method)

    @property
    def unread(self) -> str | None:
        """What keeps the weights from being read here, if anything does."""
        if self.method not in _NAMES:
            return f"{self.method} quantization"
        if self.method == "awq" and (version := self.text("version", self.text("format", "gemm"))) != "gemm":
            return f"AWQ's {version} layout"
        if self.method == "gptq" and self.layout not in ("gptq", "gptq_v2"):
            return f"GPTQ's {self.layout} layout"
        if self.method == "auto-round" and (feature := self._unread_of_auto_round()):
            return feature
        if any(self.settings.get(key) for key in _ROTATIONS):
            return "quantization with rotated inputs"
        if any("AWQ" in str(algorithm) for algorithm in _found(self.settings, "quant_algo")):
            return "quantization with scaled inputs"
        if self.method != "compressed-tensors":
            return None
        formats = {str(each) for each in _found(self.settings, "format") if each}
        return f"the {min(formats - _FORMATS)} format" if formats - _FORMATS else None

    @property
    def layout(self) -> str:
        """Of a `qweight` and the tensors beside it: awq, gptq, or gptq_v2, whose zeros are not stored less one."""
        if self.method == "auto-round":
            return _AUTO_ROUND_LAYOUTS.get(self._packing, self._packing)
        if self.method == "awq":
            return "awq"
        return self.text("checkpoint_format", self.text("format", "gptq"))

    def text(self, key: str, default: str) -> str:
        return str(self.settings.get(key) or default).lower()

    @functools.cached_property
    def group_sizes(self) -> list[int]:
        """Every number of rows or columns that share a scale. Found once, since a config may list every matrix."""
        keys = ("group_size", "weight_block_size", "block_structure")
        values = (value for key in keys for value in _found(self.settings, key))
        sizes = (size for value in values for size in (value if isinstance(value, list | tuple) else [value]))
        return list(dict.fromkeys(size for size in sizes if isinstance(size, int) and size > 0))

    @property
    def _packing(self) -> str:
        """AutoRound's name for its format. Older versions call it the backend, and may add a kernel's name."""
        stated = self.text("packing_format", self.text("backend", "auto"))
        return "marlin" if stated.endswith("marlin") else stated.removeprefix("auto_round:").partition(":")[0]

    def _unread_of_auto_round(self) -> str | None:
        if self._packing not in _AUTO_ROUND_LAYOUTS and not _AUTO_ROUND_FLOATS.fullmatch(self._packing):
            return f"AutoRound's {self._packing} format"
        # These have the tensors of another format, with other meanings.
        types = {str(each) for each in _found(self.settings, "data_type")}
        other = [kind for kind in sorted(types) if kind.startswith(("mx_int", "nvfp4_v2", "fp4_v2", "fp8_to_int"))]
        return f"AutoRound's {other[0]} type" if other else None


def _found(settings: object, key: str) -> Iterator[Any]:
    """The values of `key`, at any depth."""
    for name, value in settings.items() if isinstance(settings, Mapping) else ():
        if name == key:
            yield value
        else:
            yield from _found(value, key)
