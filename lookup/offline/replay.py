"""Scores drafting rules on recorded answers. A draft node is accepted if the recording went that way."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lookup.chat.conversation import Chat, ChatFormat
from lookup.errors import LoadError, RequestError
from lookup.limits import MAX_DRAFT_NODES
from lookup.offline.reading import RecordedChat, not_text, parse_chats, read_text
from lookup.offline.rival_rules import Rule
from lookup.spec_decode.budget import Budget
from lookup.spec_decode.costs import StepCosts
from lookup.spec_decode.draft import Draft
from lookup.spec_decode.ngram.texts.outline import index_outline
from lookup.spec_decode.speculator import DraftState, Speculator
from lookup.text.tokenizer import Tokenizer

# A step's cost by its nodes, relative to a step of one. The CPU's is the shape of the `cpu` runner's on AVX2.
COST_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cpu": lambda nodes: np.maximum(0.97 + 0.03 * nodes, 0.19 * nodes),
    "gpu": lambda nodes: 1 + (nodes - 1) / 250,
}


def modelled_costs(device: str) -> StepCosts:
    return StepCosts.from_formula(COST_CURVES[device], 1 + MAX_DRAFT_NODES)


@dataclass(frozen=True)
class Recording:
    bucket: str
    prompt: list[int]
    answer: list[int]
    outline: np.ndarray | None = field(default=None, compare=False)  # an n-gram index


@dataclass
class Score:
    """Of the tokens after each answer's first, which the prompt's own step gives."""

    tokens: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    cost: float = 0.0


class Auto(Rule):
    """Our speculator and its budget. With no model there are no logits to recycle, so the real one does better."""

    def __init__(self, speculator: Speculator, costs: StepCosts) -> None:
        self._speculator = speculator
        self._budget = Budget(costs, nodes=1, context=0, pairs=0, room=MAX_DRAFT_NODES)
        self._outline: np.ndarray | None = None

    def expect(self, outline: np.ndarray | None) -> None:
        self._outline = outline

    def start(self, prompt: list[int]) -> None:
        self._state = DraftState(self._speculator, np.array(prompt, np.int32), outline=self._outline)

    def accept(self, tokens: list[int]) -> None:
        self._state.accept(np.array(tokens, np.int32))

    def draft(self) -> Draft:
        proposal = self._state.propose(MAX_DRAFT_NODES, MAX_DRAFT_NODES, self._budget.min_probability())
        return proposal.first(self._budget.count(proposal.probabilities))

    def finish(self) -> None:
        self._state.finish()


def read_recordings(path: Path, tokenizer: Tokenizer, encoding: str = "utf-8") -> list[Recording]:
    """One for each assistant message, with the conversation before it as the prompt."""
    if (text := read_text(path, encoding)) is None:
        raise not_text(path)
    recordings = []
    chat_format = ChatFormat(tokenizer)
    for chat in parse_chats(text, path):
        turns = [turn for turn, message in enumerate(chat.messages) if turn and message["role"] == "assistant"]
        if not turns:
            raise LoadError(f"{path}, line {chat.line}: there is no answer. Add an assistant message, or `answer`.")
        outline = chat_format.outline(Chat(messages=chat.messages, tools=chat.tools))
        outline_index = index_outline(outline, tokenizer) if outline else None
        for turn in turns:
            try:
                prompt = _prompt(_before_turn(chat, turn), chat_format, tokenizer)
            except RequestError as error:
                raise LoadError(f"{path}, line {chat.line}: {error}") from error
            answer = tokenizer.encode_fragment(chat_format.written(chat.messages[turn]))
            recordings.append(Recording(chat.bucket, prompt, answer, outline_index))
    if not any(len(recording.answer) > 1 for recording in recordings):
        raise LoadError(f"{path} has no answer of two tokens or more, so there is nothing to draft.")
    return recordings


def _before_turn(chat: RecordedChat, turn: int) -> Chat:
    """With the line's fields that change the prompt. Those for sampling have had their effect on the recording."""
    variables = chat.fields.get("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise RequestError("chat_template_kwargs must be an object.")
    if "enable_thinking" in chat.fields:
        variables = {"enable_thinking": chat.fields["enable_thinking"], **variables}
    effort = chat.fields.get("reasoning_effort")
    return Chat(
        messages=chat.messages[:turn],
        tools=chat.tools,
        effort=str(effort).lower() if effort else None,
        variables=variables,
    )


def _prompt(chat: Chat, chat_format: ChatFormat, tokenizer: Tokenizer) -> list[int]:
    if tokenizer.has_chat_template:
        return chat_format.render(chat)
    return tokenizer.encode("\n".join(map(chat_format.written, chat.messages)) + "\n")


def _accepted(draft: Draft, following: list[int]) -> int:
    """How many of the following tokens lie on one path of the draft."""
    count = 0
    current = -1
    for node, (token, parent) in enumerate(zip(draft.tokens.tolist(), draft.parents.tolist(), strict=True)):
        if parent == current and token == following[count]:
            count += 1
            current = node
    return count


def replay(rule: Rule, recordings: Iterable[Recording], costs: StepCosts) -> dict[str, Score]:
    """Scores by bucket. The rule sees each answer once, in order."""
    scores: dict[str, Score] = defaultdict(Score)
    for recording in recordings:
        answer = recording.answer
        done = 1
        rule.expect(recording.outline)
        rule.start(recording.prompt)
        rule.accept(recording.answer[:1])
        while done < len(answer):
            draft = rule.draft()
            left = len(answer) - done
            draft = draft.keep(np.flatnonzero(draft.depths < left).tolist())
            accepted = _accepted(draft, answer[done : done + len(draft)])
            rule.accept(recording.answer[done : done + accepted + 1])
            done += accepted + 1

            score = scores[recording.bucket]
            score.tokens += accepted + 1
            score.steps += 1
            score.drafted += len(draft)
            score.accepted += accepted
            score.cost += float(costs.curve[1 + len(draft)])
        rule.finish()
    return scores
