"""`LLM`: lists of inputs in, and results in the same order."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from os import PathLike
from types import TracebackType
from typing import Any, Self

import numpy as np

from lookup.chat.conversation import Chat, ChatFormat
from lookup.chat.lark import Lark
from lookup.engine.engine import InternalEngine
from lookup.engine.params import EngineOptions, SamplingParams
from lookup.errors import LoadError, RequestError, context_exceeded
from lookup.models.download import fetch
from lookup.offline import llm_inputs
from lookup.offline.llm_outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    Schema,
    ScoringOutput,
    ScoringRequestOutput,
)
from lookup.offline.llm_requests import Generation, Pooling
from lookup.offline.llm_window import naming, run_all
from lookup.pooling.base import Pooler, PoolingRequest, Task
from lookup.pooling.loading import load_pooler, task_of
from lookup.progress import silent

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Schemas = Schema | Sequence[Schema | None] | None

_POOLED_AT_ONCE = 1024  # inputs, which gives the pooler enough to batch by length
_METHODS: dict[Task, str] = {"generate": "`chat` or `generate`", "embed": "`embed`", "rerank": "`score`"}


class LLM:
    """Loads a model that generates, embeds or reranks. `options` are the fields of EngineOptions. Raises LoadError.

    Each method takes one input, a list of them or an iterator, and returns a list. Its errors name the input at fault.
    """

    def __init__(self, model: str | PathLike[str] | None = None, **options: Any) -> None:
        known = [field.name for field in dataclasses.fields(EngineOptions)]
        if unknown := [name for name in options if name not in known]:
            raise LoadError(f"LLM has no option {', '.join(unknown)}. It has {', '.join(known)}.")
        chosen = dataclasses.replace(EngineOptions(**options), max_queue=None)  # The window bounds the queue.
        self._window = 2 * chosen.max_num_seqs
        self.task: Task = "generate"
        if model is not None:
            path = fetch(str(model), silent, revision=chosen.revision)
            chosen = dataclasses.replace(chosen, local_path=path)
            self.task = task_of(str(model), path)
        self._model: InternalEngine | Pooler = (
            InternalEngine(model, chosen) if self.task == "generate" else load_pooler(str(model), chosen, silent)
        )

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        schema: Schemas = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue texts or token ids, with no chat template."""
        engine = self._engine()

        def prepare(given: Prompt, params: SamplingParams, schema: Schema | None) -> Generation:
            prompt = llm_inputs.read_prompt(given)
            if constraint := llm_inputs.read_schema(schema):
                lark = Lark({})
                params = _with_grammar(params, lark.source(constraint.expression(lark)))
            return Generation(
                engine=engine,
                prompt=engine.encode(prompt) if isinstance(prompt, str) else prompt,
                prompt_text=prompt if isinstance(prompt, str) else None,
                params=params,
                schema=schema,
            )

        return self._generate("prompts", llm_inputs.as_prompts(prompts), sampling_params, schema, prepare, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        schema: Schemas = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer conversations in OpenAI's form. `tool_choice` is auto, none, required or a tool's name."""
        engine = self._engine()
        allowed = llm_inputs.read_tools(tools or (), tool_choice)
        variables = dict(chat_template_kwargs or {})
        if continue_final_message:
            variables["continue_final_message"] = True

        def prepare(conversation: Conversation, params: SamplingParams, schema: Schema | None) -> Generation:
            chat = Chat(
                messages=llm_inputs.read_conversation(conversation),
                tools=allowed,
                required=tool_choice not in ("auto", "none"),
                parallel=tool_choice in ("auto", "none", "required"),
                constraint=llm_inputs.read_schema(schema),
                variables=variables,
            )
            prepared = self._chat_format.prepare(chat)
            markers = prepared.markers if params.skip_special_tokens else None
            params = dataclasses.replace(
                _with_grammar(params, prepared.grammar),
                outline=params.outline or prepared.outline,
                reasoning_markers=params.reasoning_markers or prepared.reasoning_markers,
                stop_token_ids=[*params.stop_token_ids, *(() if params.ignore_eos else prepared.stop_ids)],
                skip_special_tokens=markers == frozenset(),
            )
            return Generation(
                engine=engine,
                prompt=prepared.prompt,
                params=params,
                schema=schema,
                new_parser=prepared.new_parser,
                hidden=frozenset() if markers is None else engine.tokenizer.special_ids - markers,
            )

        conversations = llm_inputs.as_conversations(messages)
        return self._generate("conversations", conversations, sampling_params, schema, prepare, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """An input over the model's limit is refused, unless it may be truncated. -1 cuts it to the limit."""
        request = PoolingRequest(inputs=(), dimensions=dimensions, truncate=truncate_prompt_tokens)
        vectors = self._pool("embed", "prompts", prompts, request, use_tqdm)
        return [EmbeddingRequestOutput(EmbeddingOutput(vector.tolist())) for vector in vectors]

    def score(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """A reranker's score for each document."""
        if not isinstance(query, str):
            raise RequestError(f"query must be one string, not {query!r:.60}.", "query")
        request = PoolingRequest(inputs=(), query=query, truncate=truncate_prompt_tokens)
        scores = self._pool("rerank", "documents", documents, request, use_tqdm)
        return [ScoringRequestOutput(ScoringOutput(float(score))) for score in scores]

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self._engine().tokenizer)

    def _engine(self) -> InternalEngine:
        if not isinstance(self._model, InternalEngine):
            raise self._wrong_task("generate")
        return self._model

    def _wrong_task(self, task: Task) -> RequestError:
        return RequestError(f"{self._model.status().model} can't {task}. Use it with {_METHODS[self.task]}.")

    def _generate(
        self,
        field: str,
        inputs: Iterable[Any],
        params: Params,
        schemas: Schemas,
        prepare: Callable[[Any, SamplingParams, Schema | None], Generation],
        show_bar: bool,
    ) -> list[RequestOutput]:
        context = self._engine().status().max_model_len
        shared = SamplingParams() if params is None else params

        def generations() -> Iterator[Generation]:
            rows = llm_inputs.with_settings(inputs, sampling_params=shared, schema=schemas)
            for index, (given, own_params, schema) in enumerate(rows):
                with naming(field, index):
                    if not isinstance(own_params, SamplingParams):
                        raise RequestError(f"Expected SamplingParams, not {own_params!r:.60}.", "sampling_params")
                    generation = prepare(given, own_params, schema)
                    if not generation.prompt:
                        raise RequestError("The prompt is empty.", "prompt")
                    if len(generation.prompt) >= context:
                        raise context_exceeded(context, len(generation.prompt))
                yield generation

        total = len(inputs) if isinstance(inputs, Sized) else None
        if total is not None and total > self._window:
            # A bad input near the end would waste all the work before it. To keep the prompts would take their memory.
            for _ in generations():
                pass
        return run_all(generations(), field=field, window=self._window, total=total, show_bar=show_bar)

    def _pool(self, task: Task, field: str, given: Any, request: PoolingRequest, show_bar: bool) -> list[np.ndarray]:
        pooler = self._model
        if self.task != task or not isinstance(pooler, Pooler):
            raise self._wrong_task(task)
        inputs = llm_inputs.as_prompts(given)

        def poolings() -> Iterator[Pooling]:
            for index, each in enumerate(inputs):
                with naming(field, index):
                    prompt = llm_inputs.read_prompt(each)
                yield Pooling(pooler, dataclasses.replace(request, inputs=[prompt]))

        total = len(inputs) if isinstance(inputs, Sized) else None
        return run_all(poolings(), field=field, window=_POOLED_AT_ONCE, total=total, show_bar=show_bar)


def _with_grammar(params: SamplingParams, grammar: str | None) -> SamplingParams:
    if grammar is None:
        return params
    if params.grammar is not None:
        raise RequestError("A grammar can't be combined with a schema, or with tools that are enforced.", "grammar")
    return dataclasses.replace(params, grammar=grammar)
