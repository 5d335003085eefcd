"""The parts that most families build alike, from the config fields and tensor names that they share."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lookup.errors import UnsupportedError
from lookup.models.matrix import Matrix
from lookup.models.spec import (
    GELU,
    MLP,
    SILU,
    Activation,
    Attention,
    Block,
    Branch,
    KeyValues,
    Layer,
    Linear,
    Model,
    Norm,
    Part,
    Rope,
)
from lookup.models.tensors import Tensors

Config = Any  # a transformers config, whose attributes depend on the model

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}
# "dynamic" changes only past the model's context, and `Checkpoint.fit_context` pins "longrope".
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def decoder(
    config: Config,
    tensors: Tensors,
    layer: Callable[[int, Tensors], Layer],
    final_norm: Norm | None = None,
    varying: Collection[str] = (),
    embedding: str = "embed_tokens",
) -> Model:
    """`layer` describes one layer, by its number and its tensors. It heeds `varying` settings that differ by layer."""
    if getattr(config, "is_heterogeneous", False) and (others := set(config.per_layer_attributes) - set(varying)):
        raise UnsupportedError(f"layers with a {min(others)} of their own")
    layers = tuple(layer(index, tensors / "model.layers" / index) for index in range(config.num_hidden_layers))
    table, head = _embedding_and_head(config, tensors, embedding)
    return Model(table, layers, final_norm or norm(config, tensors, "model.norm"), head)


def pre_norm_layer(
    config: Config, tensors: Tensors, mixer: Part, feed_forward: Part | tuple[Part, ...], multiplier: float = 1.0
) -> Layer:
    """Llama's arrangement: a norm before each of the two parts. Several feed-forward parts share theirs."""
    first = Block((Branch(norm(config, tensors, "input_layernorm"), mixer),), multiplier=multiplier)
    second_norm = norm(config, tensors, "post_attention_layernorm")
    parts = feed_forward if isinstance(feed_forward, tuple) else (feed_forward,)
    second = Block(tuple(Branch(second_norm, part) for part in parts), multiplier=multiplier)
    return Layer((first, second))


def norm(config: Config, tensors: Tensors, module: str, size: int | None = None, plus: float = 0.0) -> Norm:
    return Norm(tensors.floats(f"{module}.weight", size or config.hidden_size) + plus, float(config.rms_norm_eps))


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the {name} activation")
    return _ACTIVATIONS[name]


def head_dim(config: Config) -> int:
    size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return size


def window_of(config: Config, layer: int) -> int | None:
    """For a config with `layer_types`."""
    kind = config.layer_types[layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise UnsupportedError(f"layers of type {kind}")
    return config.sliding_window if kind == "sliding_attention" else None


def rope(config: Config, layer_type: str | None = None, partial: bool = False) -> Rope:
    """`partial` says whether the family can rotate only a head's first dimensions."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type")
    fraction = parameters.get("partial_rotary_factor", 1.0)
    if kind not in _ROPE_TYPES:
        raise UnsupportedError(f"RoPE of type {kind}")
    if fraction != 1 and not partial and kind != "proportional":
        raise UnsupportedError("partial RoPE in this architecture")
    if kind == "default":
        size = int(head_dim(config) * fraction)
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rope(tuple(frequencies.float().tolist()), float(scale))


def attention(
    config: Config,
    tensors: Tensors,
    rope: Rope | None,
    window: int | None = None,
    biased: bool = False,
    output_biased: bool | None = None,
    output: str = "o_proj",
    inputs: int | None = None,
) -> Attention:
    """`inputs` is the width of what it reads, if that is not the residual's."""
    heads = config.num_attention_heads
    hidden = config.hidden_size
    size = head_dim(config)
    inputs = inputs or hidden
    kv = KeyValues(config.num_key_value_heads, size, window)
    return Attention(
        heads=heads,
        kv=kv,
        scale=size**-0.5,
        query=tensors.linear("q_proj", heads * size, inputs, biased),
        key=tensors.linear("k_proj", kv.heads * size, inputs, biased),
        value=tensors.linear("v_proj", kv.heads * size, inputs, biased),
        output=tensors.linear(output, hidden, heads * size, biased if output_biased is None else output_biased),
        rope=rope,
    )


def with_head_norms(config: Config, tensors: Tensors, attention: Attention) -> Attention:
    query_norm = norm(config, tensors, "q_norm", attention.kv.head_dim)
    key_norm = norm(config, tensors, "k_norm", attention.kv.head_dim)
    return dataclasses.replace(attention, query_norm=query_norm, key_norm=key_norm)


def gated_mlp(
    config: Config,
    tensors: Tensors,
    size: int | None = None,
    biased: bool = False,
    names: Sequence[str] = _PROJECTIONS,
    function: Activation | None = None,
) -> MLP:
    """`names` are those of the gate, up and down projections."""
    function = function or activation(config.hidden_act)
    size = size or config.intermediate_size
    hidden = config.hidden_size
    gate_name, up_name, down_name = names
    return MLP(
        gate=tensors.linear(gate_name, size, hidden, biased),
        up=tensors.linear(up_name, size, hidden, biased),
        down=tensors.linear(down_name, hidden, size, biased),
        activation=function,
    )


def stacked_experts(
    tensors: Tensors, count: int, size: int, hidden: int, function: Activation, names: Sequence[str] = _PROJECTIONS
) -> MLP:
    """From a module for each expert, with these `names`, or from two tensors that hold them all."""
    gate_name, up_name, down_name = names
    if not tensors.has(f"0.{gate_name}.weight") and tensors.has("gate_up_proj"):
        return fused_experts(tensors, "gate_up_proj", "down_proj", count, size, hidden, function)
    return MLP(
        gate=stack(tensors, gate_name, count, size, hidden),
        up=stack(tensors, up_name, count, size, hidden),
        down=stack(tensors, down_name, count, hidden, size),
        activation=function,
    )


def stack(tensors: Tensors, name: str, count: int, rows: int, columns: int) -> Linear:
    """One projection of every expert, from a module for each."""
    each = [tensors.matrix(f"{expert}.{name}.weight", rows, columns) for expert in range(count)]
    if len({matrix.format for matrix in each}) > 1:
        raise UnsupportedError("experts of one layer that differ in their format")
    return Linear(Matrix.stack_experts(each))


def fused_experts(
    tensors: Tensors,
    gate_up: str,
    down: str,
    count: int,
    size: int,
    hidden: int,
    function: Activation,
    transposed: bool = False,
) -> MLP:
    gate, up = tensors.matrix(gate_up, count, 2 * size, hidden, transposed=transposed).split(size, size)
    downs = tensors.matrix(down, count, hidden, size, transposed=transposed)
    return MLP(Linear(gate), Linear(up), Linear(downs), function)


def _embedding_and_head(config: Config, tensors: Tensors, module: str) -> tuple[Matrix, Matrix]:
    """Like transformers, this takes a tied matrix under either name, and unties a stored head that differs."""
    names = [f"model.{module}.weight", "lm_head.weight"]
    tied = config.tie_word_embeddings
    if tied:
        names = [name for name in names if tensors.has(name)] or names
    embedding, head = (tensors.matrix(name, config.vocab_size, config.hidden_size) for name in (names[0], names[-1]))
    return embedding, embedding if tied and (len(names) == 1 or equal(embedding, head)) else head


def equal(one: Matrix, other: Matrix) -> bool:
    pairs = zip(one.chunks(), other.chunks(), strict=True)
    return one.stacks_with(other) and all(torch.equal(a.float(), b.float()) for (_, a), (_, b) in pairs)
