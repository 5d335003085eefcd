"""Writes GGUF files with the `gguf` package: changed copies of others, and tensors of random blocks."""

import gguf
import numpy as np


def random_blocks(kind, rows, columns, seed=0):
    """uint8 [row, byte]: any bytes whose weights are finite and of a usual size."""
    kind, random = gguf.GGMLQuantizationType[kind], np.random.default_rng(seed)
    width, size = gguf.GGML_QUANT_SIZES[kind]
    blocks, found = np.empty((0, size), np.uint8), rows * columns // width
    while len(blocks) < found:
        drawn = random.integers(0, 256, (8 * found, size), np.uint8)
        if kind.name == "NVFP4":
            drawn[:, :4] &= 127  # Its scales have no sign.
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(drawn, kind)).max(1)
        blocks = np.concatenate([blocks, drawn[(largest < 3000) & (largest > 0.01)]])
    return blocks[:found].reshape(rows, -1)


def read_all(file):
    """The metadata as (value, types), and the tensors as (data, type)."""
    reader = gguf.GGUFReader(file)
    metadata = {key: (f.contents(), f.types) for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {each.name: (np.array(each.data), each.tensor_type.name) for each in reader.tensors}


def write(file, metadata, tensors, **options):
    """A value of `metadata` may be plain. A tensor or a value of None is left out."""
    architecture = metadata["general.architecture"]
    writer = gguf.GGUFWriter(file, architecture if isinstance(architecture, str) else architecture[0], **options)
    for key, entry in metadata.items():
        if key != "general.architecture" and entry is not None:
            value, types = entry if isinstance(entry, tuple) else (entry, [gguf.GGUFValueType.get_type(entry)])
            writer.add_key_value(key, value, *types)
    for name, entry in tensors.items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=gguf.GGMLQuantizationType[entry[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def changed(original, file, metadata=None, tensors=None, **options):
    old_metadata, old_tensors = read_all(original)
    return write(file, old_metadata | (metadata or {}), old_tensors | (tensors or {}), **options)


def quantized(original, file, kind, **options):
    """With every 16-bit matrix as `kind`."""
    target, tensors = gguf.GGMLQuantizationType[kind], read_all(original)[1]
    matrices = {
        name: (gguf.quantize(gguf.dequantize(data, gguf.GGMLQuantizationType.BF16), target), kind)
        for name, (data, old) in tensors.items()
        if old == "BF16"
    }
    return changed(original, file, tensors=matrices, **options)
