"""Adds the end of a drafter's pass to a program: from the normed residual to each output's likeliest tokens."""

from collections.abc import Sequence

import numpy as np
import torch

from lookup.models.drafters.spec import Drafter
from lookup.models.spec import Linear, Model
from lookup.runners.cpu import candidates
from lookup.runners.cpu.buffers import Buffer, Scratch, padded
from lookup.runners.cpu.builder import Builder
from lookup.runners.cpu.candidates import MAX_CANDIDATES, MAX_RARE_TOKENS
from lookup.runners.cpu.packing import BLOCK
from lookup.runners.cpu.shortlist import four_bit_copy, rankable_rows, shortlist_rows
from lookup.runners.drafter import TOP, Ranking


class DrafterOutput:
    """`markov_input` is what a Markov bias multiplies, if the drafter has one."""

    def __init__(
        self, builder: Builder, drafter: Drafter, target: Model, x: Buffer, markov_input: Buffer | None = None
    ) -> None:
        model = drafter.model
        space = builder.space
        outputs = x.rows
        self._builder = builder
        self._candidates = candidates.Candidates(
            rows=space.buffer(outputs, MAX_CANDIDATES, dtype=np.int32),
            scores=space.buffer(outputs, MAX_CANDIDATES),
            counts=space.buffer(outputs, dtype=np.int32),
            rest=space.buffer(outputs),
        )
        self._rare_tokens = space.buffer(outputs, MAX_RARE_TOKENS + 1, dtype=np.int32)
        self._tokens = space.buffer(outputs, TOP, dtype=np.int32)
        self._logprobs = space.buffer(outputs, TOP)

        all_rows = np.arange(rankable_rows(drafter, target), dtype=np.int32)
        token_ids = all_rows if drafter.token_ids is None else np.ascontiguousarray(drafter.token_ids, np.int32)
        shortlisted = shortlist_rows(drafter, target)
        ranked_rows = all_rows if shortlisted is None else all_rows[shortlisted]
        rare_rows = np.full(target.vocab_size, -1, np.int32)
        rare_rows[token_ids] = all_rows
        rare_rows[token_ids[ranked_rows]] = -1
        self.shortlist: np.ndarray | None = None
        if shortlisted is not None:
            self.shortlist = np.zeros(target.vocab_size, bool)
            self.shortlist[token_ids[ranked_rows]] = True

        head = model.head if shortlisted is None else four_bit_copy(model.head, shortlisted)
        self._width = head.rows
        self._logits = builder.logits(x, model, head)
        markov = drafter.block.markov if drafter.block else None
        if markov and markov_input:
            bias = markov.output if shortlisted is None else _shortened(markov.output, shortlisted)
            builder.add_linear(self._logits, markov_input, bias)
        choose = candidates.Choose(self._candidates, self._logits, ranked_rows, self._rare_tokens, rare_rows)
        builder.program.add_by_row(candidates.choose, choose, outputs)
        if shortlisted is not None:
            self._rescore(x, Linear(model.head), scale=model.logit_scale, cap=model.logit_cap or 0, adds=False)
            if markov and markov_input:
                self._rescore(markov_input, markov.output, scale=1, cap=0, adds=True)
        builder.by_row(candidates.report, candidates.Report(self._tokens, self._logprobs, self._candidates, token_ids))

    def set_inputs(self, outputs: int, rare_tokens: Sequence[np.ndarray] | None) -> None:
        self._builder.set_rows(self._tokens.rows, outputs)
        table = self._builder.space.read(self._rare_tokens)
        if rare_tokens is None or self.shortlist is None:
            table[:, 0] = -1
            return
        for output in range(outputs):
            tokens = rare_tokens[output][:MAX_RARE_TOKENS]
            table[output, : len(tokens)] = tokens
            table[output, len(tokens)] = -1

    def ranking(self) -> Ranking:
        space = self._builder.space
        return Ranking(space.read(self._tokens).copy(), space.read(self._logprobs).copy())

    def logits(self) -> torch.Tensor:
        return torch.from_numpy(self._builder.space.read(self._logits)[:, : self._width].copy())

    def _rescore(self, x: Buffer, linear: Linear, scale: float, cap: float, adds: bool) -> None:
        operation = candidates.Rescore(
            candidates=self._candidates,
            x=x,
            weights=self._builder.table(linear.matrix, linear.bias),
            scale=float(scale),
            cap=float(cap),
            adds=adds,
            unpacked=Scratch((1, padded(linear.matrix.columns, BLOCK))),
        )
        self._builder.program.add(candidates.rescore, operation, x.rows, candidates.RESCORE_TASKS)


def _shortened(linear: Linear, rows: np.ndarray) -> Linear:
    bias = None if linear.bias is None else linear.bias[torch.from_numpy(rows)]
    return Linear(four_bit_copy(linear.matrix, rows), bias)
