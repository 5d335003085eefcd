"""Trained drafters with random weights, in the proportions that published ones have to their targets."""

import dataclasses

import numpy as np
import torch

from lookup.models.drafters.spec import Drafter, Fusion, Kind, MarkovBias, MaskedBlock, Tap, Taps
from lookup.models.matrix import Matrix
from lookup.models.spec import MLP, SILU, Attention, Block, Branch, KeyValues, Layer, Linear, Model, Norm

_DISTINCT_ROWS = 509  # of a matrix. The others repeat them.
_BLOCK_LAYERS = 5
_BLOCK_SIZES = {"DFlash": 16, "DSpark": 8}
_MARKOV_RANK = 256
_EAGLE_VOCABULARY = 32000


def attention_layer(target: Model) -> tuple[Layer, Attention]:
    """The target's last layer that has keys of its own, and its attention."""
    return [
        (layer, part)
        for layer in target.layers
        if isinstance(part := layer.blocks[0].branches[0].part, Attention) and part.key
    ][-1]


def random_drafter(kind: Kind, target: Model, depth: int) -> Drafter:
    """`depth` is the target's number of layers, of which `target` need only hold the `attention_layer`."""
    layer, a = attention_layer(target)
    hidden = target.hidden
    vocab_size = target.vocab_size
    last = len(target.layers)
    final = Taps((Tap(last, target.norm),))

    def head(*layers: Layer) -> Model:
        return Model(target.embedding, layers, _norm(hidden), target.head)

    if kind == "draft model":  # as Llama 3.2 1B is to Llama 3.1 8B
        table = _linear(vocab_size, hidden // 2).matrix
        layers = tuple(_layer(a, hidden // 2) for _ in range(max(1, depth // 2)))
        return Drafter(kind, kind, Model(table, layers, _norm(hidden // 2), table))
    if kind == "MTP":  # one more of the target's layers, with any experts
        first = dataclasses.replace(layer.blocks[0], branches=(Branch(_norm(hidden), _attention(a, hidden, hidden)),))
        fusion = Fusion(_norm(hidden), _norm(hidden), _linear(hidden, 2 * hidden))
        return Drafter(kind, kind, head(Layer((first, *layer.blocks[1:2]))), final, fusion)
    if kind == "assistant":
        width = hidden // 4
        layers = tuple(_layer(a, width, key=None, value=None, kv=a.kv) for _ in range(4))
        model = Model(target.embedding, layers, _norm(width), _linear(vocab_size, width).matrix)
        fusion = Fusion(None, None, _linear(width, 2 * hidden), feedback=_linear(hidden, width))
        return Drafter(kind, kind, model, final, fusion)
    if kind == "EAGLE-3":
        rows = min(_EAGLE_VOCABULARY, vocab_size // 2)
        first = Block((Branch(None, _attention(a, 2 * hidden, hidden)),))
        model = dataclasses.replace(head(Layer((first, _mlp(hidden)))), head=_linear(rows, hidden).matrix)
        taps = Taps(tuple(Tap(last) for _ in range(3)), projection=_linear(hidden, 3 * hidden))
        fusion = Fusion(_norm(hidden), _norm(hidden), projection=None, norms_feedback=False)
        return Drafter(kind, kind, model, taps, fusion, token_ids=2 * np.arange(rows, dtype=np.int32))
    model = head(*(_layer(a, hidden, causal=False) for _ in range(min(_BLOCK_LAYERS, depth))))
    taps = Taps(tuple(Tap(last) for _ in range(5)), projection=_linear(hidden, 5 * hidden), output_norm=_norm(hidden))
    rank = min(_MARKOV_RANK, hidden)
    markov = MarkovBias(_linear(vocab_size, rank).matrix, _linear(vocab_size, rank)) if kind == "DSpark" else None
    block = MaskedBlock(size=_BLOCK_SIZES[kind], mask_token=0, first_guess=0 if markov else 1, markov=markov)
    return Drafter(kind, kind, model, taps, block=block)


def _layer(like: Attention, hidden: int, **changes: object) -> Layer:
    attention = dataclasses.replace(_attention(like, hidden, hidden), **changes)  # type: ignore[arg-type]
    return Layer((Block((Branch(_norm(hidden), attention),)), _mlp(hidden)))


def _attention(like: Attention, inputs: int, outputs: int) -> Attention:
    kv = KeyValues(like.kv.heads, like.kv.head_dim)
    queries = like.heads * kv.head_dim
    return Attention(
        heads=like.heads,
        kv=kv,
        scale=kv.head_dim**-0.5,
        query=_linear(queries, inputs),
        key=_linear(kv.heads * kv.head_dim, inputs),
        value=_linear(kv.heads * kv.head_dim, inputs),
        output=_linear(outputs, queries),
        rope=like.rope,
    )


def _mlp(hidden: int) -> Block:
    inner = 3 * hidden
    mlp = MLP(gate=_linear(inner, hidden), up=_linear(inner, hidden), down=_linear(hidden, inner), activation=SILU)
    return Block((Branch(_norm(hidden), mlp),))


def _norm(width: int) -> Norm:
    return Norm(torch.ones(width), 1e-6)


def _linear(rows: int, columns: int) -> Linear:
    noise = torch.randn(min(rows, _DISTINCT_ROWS), columns, generator=torch.Generator().manual_seed(rows))
    weights = (noise / columns**0.5).bfloat16()
    return Linear(Matrix(rows, columns, weights.dtype, lambda wanted: weights[torch.from_numpy(wanted % len(weights))]))
