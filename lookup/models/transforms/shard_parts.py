"""One rank's share of each part. The results of all ranks' shares add up to the part's result."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lookup.models.spec import (
    MLP,
    Attention,
    Convolution,
    GatedDeltaNet,
    KeyValues,
    LayerEmbedding,
    Linear,
    Mamba2,
    MoE,
    Norm,
    Part,
    ShortConvolution,
)
from lookup.models.transforms.shard_linears import (
    even_share,
    expand,
    share_of_inputs,
    take_inputs,
    take_outputs,
    with_bias_once,
)


class HeadShare(NamedTuple):
    heads: np.ndarray
    groups: np.ndarray  # the KV heads that they read, or what a recurrent layer has in their place


def can_divide_heads(heads: int, groups: int, size: int) -> bool:
    return size <= groups or (size % groups == 0 and size <= heads)


def divide_heads(heads: int, groups: int, rank: int, size: int) -> HeadShare:
    """A rank gets whole groups. With more ranks than groups, a group's ranks each repeat it and divide its heads."""
    per_group = heads // groups
    if size <= groups:
        own = even_share(groups, rank, size)
        return HeadShare(heads=expand(own, per_group), groups=own)
    repeats = size // groups
    group, place = divmod(rank, repeats)
    return HeadShare(heads=group * per_group + even_share(per_group, place, repeats), groups=np.array([group]))


def shard_part(part: Part, kvs: Mapping[KeyValues, KeyValues], rank: int, size: int) -> Part | None:
    """`kvs` has the rank's share of each KV cache. None, on every rank alike, for a part that can't be cut."""
    match part:
        case Attention():
            return _attention(part, kvs[part.kv], rank, size)
        case MLP():
            return _mlp(part, 1, rank, size)
        case MoE():
            return _moe(part, rank, size)
        case ShortConvolution():
            return _short_convolution(part, rank, size)
        case GatedDeltaNet():
            return _gated_delta_net(part, rank, size)
        case Mamba2():
            return _mamba2(part, rank, size)
        case LayerEmbedding():
            return None  # It is too small to be worth an all-reduce.


def _attention(part: Attention, kv: KeyValues, rank: int, size: int) -> Attention:
    heads, groups = divide_heads(part.heads, part.kv.heads, rank, size)
    channels = expand(heads, kv.head_dim)
    kv_channels = expand(groups, kv.head_dim)
    return dataclasses.replace(
        part,
        heads=len(heads),
        kv=kv,
        query=take_outputs(part.query, channels),
        key=part.key and take_outputs(part.key, kv_channels),
        value=part.value and take_outputs(part.value, kv_channels),
        output=take_inputs(part.output, channels, rank),
        sinks=None if part.sinks is None else part.sinks[heads],
        gate=part.gate and take_outputs(part.gate, expand(heads, part.gate.matrix.rows // part.heads)),
    )


def _mlp(part: MLP, experts: int, rank: int, size: int) -> MLP | None:
    if (inner := share_of_inputs(part.down.matrix, rank, size)) is None:
        return None
    rows = (np.arange(experts)[:, None] * part.down.matrix.columns + inner).ravel()
    return dataclasses.replace(
        part,
        gate=part.gate and take_outputs(part.gate, rows),
        up=take_outputs(part.up, rows),
        down=take_inputs(part.down, inner, rank),
    )


def _moe(part: MoE, rank: int, size: int) -> MoE | None:
    """Every rank routes alike and has a slice of every expert, so the load is even whichever are chosen."""
    if (experts := _mlp(part.experts, part.count, rank, size)) is None:
        return None
    latent: tuple[Linear, Linear] | None = None
    if part.latent:
        into_latent, out_of_latent = part.latent
        latent = into_latent, with_bias_once(out_of_latent, rank)
    return dataclasses.replace(part, experts=experts, latent=latent)


def _short_convolution(part: ShortConvolution, rank: int, size: int) -> ShortConvolution | None:
    if (inputs := share_of_inputs(part.output.matrix, rank, size)) is None:
        return None
    (channels,) = inputs
    width = part.output.matrix.columns
    return ShortConvolution(
        input=take_outputs(part.input, np.concatenate([channels, width + channels, 2 * width + channels])),
        convolution=_take_channels(part.convolution, channels),
        output=take_inputs(part.output, channels, rank),
    )


def _gated_delta_net(part: GatedDeltaNet, rank: int, size: int) -> GatedDeltaNet | None:
    if not can_divide_heads(part.value_heads, part.key_heads, size):
        return None
    heads, groups = divide_heads(part.value_heads, part.key_heads, rank, size)
    keys = expand(groups, part.key_dim)
    values = expand(heads, part.value_dim)
    key_width = part.key_heads * part.key_dim
    mixed = np.concatenate([keys, key_width + keys, 2 * key_width + values])
    return dataclasses.replace(
        part,
        key_heads=len(groups),
        value_heads=len(heads),
        qkv=take_outputs(part.qkv, mixed),
        gate=take_outputs(part.gate, values),
        rate=take_outputs(part.rate, heads),
        decay=take_outputs(part.decay, heads),
        convolution=_take_channels(part.convolution, mixed),
        decay_scale=part.decay_scale[heads],
        decay_bias=part.decay_bias[heads],
        output=take_inputs(part.output, values, rank),
    )


def _mamba2(part: Mamba2, rank: int, size: int) -> Mamba2 | None:
    if not can_divide_heads(part.heads, part.groups, size):
        return None
    shares = [divide_heads(part.heads, part.groups, each, size) for each in range(size)]
    width = part.heads * part.head_dim
    # A norm may lie within one rank or span them all. The runners don't sum over only some.
    if part.norm_width < width and any(len(share.heads) * part.head_dim % part.norm_width for share in shares):
        return None
    heads, groups = shares[rank]
    values = expand(heads, part.head_dim)
    states = expand(groups, part.state_dim)
    mixed = np.concatenate([values, width + states, width + part.groups * part.state_dim + states])
    return dataclasses.replace(
        part,
        heads=len(heads),
        groups=len(groups),
        input=take_outputs(part.input, mixed),
        gate=take_outputs(part.gate, values),
        step=take_outputs(part.step, heads),
        convolution=_take_channels(part.convolution, mixed),
        step_bias=part.step_bias[heads],
        decay_scale=part.decay_scale[heads],
        skip=part.skip[heads],
        norm=Norm(part.norm.weight[values], part.norm.epsilon),
        output=take_inputs(part.output, values, rank),
    )


def _take_channels(convolution: Convolution, channels: np.ndarray) -> Convolution:
    return Convolution(convolution.weight[channels], None if convolution.bias is None else convolution.bias[channels])
