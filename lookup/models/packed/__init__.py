"""Quantized matrices in safetensors files. Each is known by the tensors that it is stored as."""

from collections.abc import Callable

from lookup.models.matrix import Matrix
from lookup.models.packed import awq, compressed, fp4, gptq, scaled
from lookup.models.packed.group import TensorGroup

# By the end of the name of the tensor that holds the codes, and its type.
READERS: dict[tuple[str, str], Callable[[TensorGroup], Matrix]] = {
    ("", "F8_E4M3"): scaled.read,
    ("", "I8"): scaled.read,
    ("", "U8"): fp4.read,
    ("_blocks", "U8"): fp4.read,
    ("_packed", "U8"): fp4.read,
    ("_packed", "I32"): compressed.read,
    ("qweight", "I32"): lambda group: (awq if group.scheme.layout == "awq" else gptq).read(group),
}
