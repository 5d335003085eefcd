"""Random matrices in each safetensors format, packed bit by bit as the format specifies, and what they mean.

A packer takes a shape, and returns the tensors by the end of their names, and the weights.
"""

import json
import shutil
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, bits, dtype=np.int32):
    """Each row as a stream of bits, the lowest first."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(dtype))


def _scales(size, *shape, dtype=torch.float16):
    return (size * (0.5 + torch.rand(shape))).to(dtype)


def _integers(shape, bits, size, symmetric, shuffled=False, dtype=torch.float16):
    rows, columns = shape
    groups = torch.arange(columns) // (size or columns)
    groups, count = groups[torch.randperm(columns)] if shuffled else groups, int(groups[-1]) + 1
    codes, scales = torch.randint(2**bits, shape), _scales(0.3 / 2**bits, rows, count, dtype=dtype)
    zeros = torch.full((rows, count), 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, (rows, count))
    return codes, scales, zeros, groups.int(), scales.float()[:, groups] * (codes - zeros[:, groups])


def gptq(shape, bits=4, size=64, symmetric=True, shuffled=False, less=1):
    codes, scales, zeros, groups, weights = _integers(shape, bits, size, symmetric, shuffled)
    stored = words(zeros.T - less, 3) if bits == 3 else words(zeros.T, bits) - words(0 * zeros.T + less, bits)
    packed = {"qweight": words(codes, bits).T, "qzeros": stored}
    return packed | {"scales": scales.T, "g_idx": groups}, weights


def awq(shape, size=32):
    def interleaved(values):
        return words(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, _, weights = _integers(shape, 4, size, False)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, weights


def compressed(shape, bits=4, size=32, symmetric=True, shuffled=False):
    codes, scales, zeros, groups, weights = _integers(shape, bits, size, symmetric, shuffled, torch.bfloat16)
    tensors = {"_packed": words(codes, bits), "_scale": scales, "_shape": torch.tensor(shape)}
    tensors |= {} if symmetric else {"_zero_point": words(zeros.T, bits).T}
    return tensors | ({"_g_idx": groups} if shuffled else {}), weights


def int8(shape, symmetric=True):
    codes, scales, zeros, _, weights = _integers(shape, 8, None, symmetric, dtype=torch.bfloat16)
    tensors = {"": (codes - 128).to(torch.int8), "_scale": scales}
    return tensors | ({} if symmetric else {"_zero_point": (zeros - 128).to(torch.int8)}), weights


def fp8(shape, block=None, end="_scale"):
    """`block` is the rows and columns that share a scale. None is all of them."""
    codes, sizes = (40 * torch.randn(shape)).to(FP8), block or (None, None)
    rows, columns = (torch.arange(length) // (size or length) for length, size in zip(shape[-2:], sizes, strict=True))
    scales = _scales(0.003, *shape[:-2], int(rows[-1]) + 1, int(columns[-1]) + 1, dtype=torch.float32)
    weights = codes.float() * scales[..., rows, :][..., columns]
    return {"": codes, end: scales if block else scales.view(shape[:-2])}, weights


def mxfp4(shape, ends=("_packed", "_scale")):
    codes, exponents = torch.randint(16, shape), torch.randint(120, 124, (*shape[:-1], shape[-1] // 32))
    weights = _FP4[codes] * torch.exp2(exponents - 127.0).repeat_interleave(32, -1)
    blocks = codes.unflatten(-1, (-1, 32)) if ends[0] == "_blocks" else codes
    return {ends[0]: words(blocks, 4, np.uint8), ends[1]: exponents.to(torch.uint8)}, weights


def nvfp4(shape, modelopt=False):
    codes, scales = torch.randint(16, shape), _scales(200, shape[0], shape[1] // 16, dtype=FP8)
    factor, packed = _scales(2e-4, dtype=torch.float32), words(codes, 4, np.uint8)
    tensors = {"": packed, "_scale_2": factor} if modelopt else {"_packed": packed, "_global_scale": 1 / factor[None]}
    return tensors | {"_scale": scales}, _FP4[codes] * scales.float().repeat_interleave(16, 1) * factor


def _compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{format}-quantized", "config_groups": groups}


_GPTQ = {"quant_method": "gptq", "group_size": 64}


def _auto_round(packing_format, **settings):
    return {"quant_method": "auto-round", "packing_format": packing_format, "group_size": 64, **settings}


# A packer, and the config's `quantization_config`.
PACKINGS = {
    "fp8-tensor": (fp8, {"quant_method": "fp8"}),
    "fp8-channel": (partial(fp8, block=(1, None)), _compressed("float")),
    "fp8-block": (
        partial(fp8, block=(128, 128), end="_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "awq": (awq, {"quant_method": "awq", "version": "GEMM", "group_size": 32}),
    "gptq": (gptq, _GPTQ),
    "gptq-ordered": (partial(gptq, symmetric=False, shuffled=True), _GPTQ),
    "gptq-v2": (partial(gptq, symmetric=False, less=0), _GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq-8": (partial(gptq, bits=8, size=None, symmetric=False), _GPTQ | {"group_size": -1}),
    "gptq-3": (partial(gptq, bits=3), _GPTQ),
    "gptq-2": (partial(gptq, bits=2, symmetric=False), _GPTQ),
    "w4a16": (compressed, _compressed("pack", group_size=32)),
    "w4a16-zeros": (partial(compressed, symmetric=False, shuffled=True), _compressed("pack", group_size=32)),
    "w8a16": (partial(compressed, bits=8, size=None), _compressed("pack")),
    "w8a8": (int8, _compressed("int")),
    "w8a8-zeros": (partial(int8, symmetric=False), _compressed("int")),
    "mxfp4": (mxfp4, _compressed("mxfp4-pack", group_size=32)),
    "nvfp4": (nvfp4, _compressed("nvfp4-pack", group_size=16)),
    "nvfp4-modelopt": (partial(nvfp4, modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "auto-round-gptq": (partial(gptq, symmetric=False), _auto_round("auto_round:auto_gptq")),
    "auto-round-own": (partial(gptq, symmetric=False, less=0), _auto_round("auto_round")),
    "auto-round-gptqmodel": (partial(gptq, bits=2, symmetric=False, less=0), _auto_round("auto_round:gptqmodel")),
    "auto-round-awq": (partial(awq, size=64), _auto_round("auto_round:auto_awq")),
    "auto-round-mixed": (partial(gptq, bits=8, size=32), _auto_round("auto", extra_config={"a": {"group_size": 32}})),
    "auto-round-old": (gptq, {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}),
    "auto-round-fp8": (partial(fp8, block=(1, None)), _auto_round("auto_round:fp8_static")),
    "auto-round-mxfp4": (mxfp4, _auto_round("auto_round:llm_compressor", data_type="mx_fp", group_size=32)),
    "auto-round-nvfp4": (nvfp4, _auto_round("auto_round:llm_compressor", data_type="nv_fp", group_size=16)),
}
# Settings that make a tiny model's rows whole numbers of groups, and not of FP8's blocks.
WIDE = {
    "hidden_size": 192,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "num_attention_heads": 4,
    "head_dim": 16,
}


def pack_model(original, folder, pack, settings, chosen=lambda name: name.endswith("_proj.weight")):
    """Two copies of a model with new weights for the chosen matrices: one packed, and one plain with the same."""
    torch.manual_seed(0)
    packed, plain = load_file(original / "model.safetensors"), load_file(original / "model.safetensors")
    for name in list(filter(chosen, plain)):
        tensors, plain[name] = pack(tuple(packed.pop(name).shape))
        for end, tensor in tensors.items():
            packed[name + end if end[:1] in ("", "_") else name.removesuffix("weight") + end] = tensor
    for kind, tensors in {"packed": packed, "plain": plain}.items():
        shutil.copytree(original, folder / kind)
        save_file(
            {k: v.contiguous() for k, v in tensors.items()}, folder / kind / "model.safetensors", {"format": "pt"}
        )
    config = folder / "packed/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return folder / "packed", folder / "plain"
