"""The cuda runner's step for a model of any shape and format, with no checkpoint."""

import dataclasses
import math

import torch

from benchmarks.gpu.drafter_shapes import random_drafter
from lookup.models import spec
from lookup.models.families import describe
from lookup.models.matrix import Matrix
from lookup.models.tensors import Tensors
from lookup.progress import silent
from lookup.runners.base import RunnerOptions
from lookup.runners.cuda.drafter_step import DrafterStep
from lookup.runners.cuda.step import Step
from lookup.runners.cuda.tiling import Limits
from tests.support.models import tiny_config
from tests.support.quantized import random_quantized

H100 = Limits(nodes=2048, segments=64, context=4096, programs=264)


class RandomTensors:
    """Every matrix whose columns suit `quantization` is in it. On the meta device, all rows of a matrix are alike.

    There, `ordered` gives each expert an order of columns.
    """

    def __init__(self, quantization=None, meta=False, ordered=False):
        self._ordered = ordered
        self._quantization, self._meta, self._generator = quantization, meta, torch.Generator().manual_seed(0)

    def has(self, name, shape):
        return ".experts.0." not in name and name != "lm_head.weight"

    def floats(self, name, shape):
        return 0.5 + torch.rand(shape, generator=self._generator)

    def matrix(self, name, shape, transposed):
        rows, columns, q = math.prod(shape[:-1]), shape[-1], self._quantization
        stored, seed = 1 if self._meta else rows, int(torch.randint(10**6, (), generator=self._generator))
        if q and columns % math.lcm(q.span, 32) == 0:
            weights = random_quantized(q, stored, columns, seed)
        else:
            weights = torch.randn(stored, columns, generator=self._generator) / columns**0.5
        if not self._meta:
            return Matrix.of(weights)
        empty = (
            weights.to("meta")
            if torch.is_tensor(weights)
            else weights._rebuilt(lambda n: getattr(weights, n).to("meta"))
        )
        order = tuple(range(columns)) * shape[0] if self._ordered and len(shape) == 3 else None
        format = Matrix.of(weights).format
        return Matrix(rows, columns, format, lambda wanted: empty[torch.from_numpy(0 * wanted)], order)


def random_model(name, quantization=None, meta=False, ordered=False, **settings):
    """`name` is that of a tiny model, and `settings` change its config."""
    return describe(tiny_config(name, settings, wrapped=False), Tensors(RandomTensors(quantization, meta, ordered)))


def replacing(value, kind, change):
    """A description with `change` applied to each object of this class. What was one object stays one."""
    done = {}

    def visit(value):
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if not dataclasses.is_dataclass(value) or isinstance(value, Matrix):
            return value
        if id(value) not in done:
            fields = {each.name: visit(getattr(value, each.name)) for each in dataclasses.fields(value)}
            copy = dataclasses.replace(value, **fields)
            done[id(value)] = change(copy) if isinstance(copy, kind) else copy
        return done[id(value)]

    return visit(value)


def with_adapters(model, ranks):
    """Random adapters of these ranks, on all linears but the experts'. The first leaves out two in three."""
    generator = torch.Generator().manual_seed(0)
    experts = {linear.matrix for e in model.find(spec.MoE) for linear in (e.experts.gate, e.experts.up, e.experts.down)}
    places = {linear.matrix: place for place, linear in enumerate(model.find(spec.Linear))}

    def term(adapter, matrix):
        down = torch.randn(ranks[adapter], matrix.columns, generator=generator) / matrix.columns**0.5
        up = torch.randn(matrix.rows, ranks[adapter], generator=generator) / (4 * ranks[adapter]) ** 0.5
        return spec.LowRank(adapter, down, up)

    def adapted(linear):
        if linear.matrix in experts:
            return linear
        adapters = range(places[linear.matrix] % 3 > 0, len(ranks))
        return dataclasses.replace(linear, low_ranks=tuple(term(adapter, linear.matrix) for adapter in adapters))

    return dataclasses.replace(replacing(model, spec.Linear, adapted), adapters=tuple(f"rank-{rank}" for rank in ranks))


def with_images(model, levels=2):
    """With all that any vision family has: DeepStack levels, three RoPE axes and attention over whole images."""

    def with_axes(rope):
        return dataclasses.replace(rope, axes=tuple(index % 3 for index in range(len(rope.frequencies))))

    model = replacing(model, spec.Rope, with_axes)
    model = replacing(model, spec.Attention, lambda a: dataclasses.replace(a, sees_whole_images=True))
    return dataclasses.replace(model, image_levels=levels)


def step_of(model, dtype, device, limits=H100, kv_dtype=None, drafter=None):
    options = RunnerOptions(torch.device(device), dtype, 1, limits.context, limits.segments, None, kv_dtype)
    step = Step(model, options, dtype, limits, silent, drafter)
    step.pools.allocate(800, 800, 4)
    return step


def steps_with_drafter(model, kind, dtype, device, limits=H100, change=lambda drafter: drafter, kv_dtype=None):
    """The target's step, and that of a random drafter of this kind after `change`."""
    step = step_of(model, dtype, device, limits, kv_dtype, drafter=change(random_drafter(kind, model, depth=1)))
    return step, DrafterStep(step, silent)


def make_step(name, dtype, device, limits=H100, quantization=None, **settings):
    return step_of(random_model(name, quantization, device == "meta", **settings), dtype, device, limits)
