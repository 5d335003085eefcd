"""What a config says about its quantized weights, beyond what their tensors show."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp4": "MXFP4"}
_NAMES |= {"compressed-tensors": "compressed-tensors", "modelopt": "ModelOpt"}
_FORMATS = {"dense", "mixed-precision", "mxfp8-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"}
_FORMATS |= {f"{kind}-quantized" for kind in ("int", "float", "naive", "pack")}


@dataclass(frozen=True)
class Scheme:
    """A `quantization_config`."""

    settings: Mapping[str, Any]

    @property
    def method(self) -> str:
        return self.text("quant_method", "modelopt" if "producer" in self.settings else "unnamed")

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
        if self.method == "gptq" and self.gptq_layout not in ("gptq", "gptq_v2"):
            return f"GPTQ's {self.gptq_layout} layout"
        if self.settings.get("transform_config") or self.settings.get("rotation"):
            return "quantization with rotated inputs"
        if any("AWQ" in str(algorithm) for algorithm in _found(self.settings, "quant_algo")):
            return "quantization with scaled inputs"
        formats = {each for each in _found(self.settings, "format") if each} if "-" in self.method else set()
        return f"the {min(formats - _FORMATS)} format" if formats - _FORMATS else None

    @property
    def gptq_layout(self) -> str:
        return self.text("checkpoint_format", self.text("format", "gptq"))

    def text(self, key: str, default: str) -> str:
        return str(self.settings.get(key) or default).lower()

    def group_sizes(self) -> list[int]:
        """Every number of rows or columns that the config says share a scale."""
        blocks = [each for key in ("weight_block_size", "block_structure") for each in _found(self.settings, key)]
        sizes = [*_found(self.settings, "group_size"), *(size for block in blocks for size in block or ())]
        return [size for size in sizes if isinstance(size, int) and size > 0]


def _found(settings: object, key: str) -> Iterator[Any]:
    """The values of `key`, at any depth."""
    for name, value in settings.items() if isinstance(settings, Mapping) else ():
        if name == key:
            yield value
        else:
            yield from _found(value, key)
