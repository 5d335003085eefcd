"""No field that can change an answer is dropped without a word: it is honoured, refused, or on the docs' list."""

import json
import re
from pathlib import Path
from typing import TypedDict

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types import completion_create_params
from openai.types.beta import response_create_params as beta_response_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from lookup_server.api.anthropic.messages_schema import CountRequest, MessagesRequest, messages_job
from lookup_server.api.content_schema import medium_of
from lookup_server.api.openai import completions
from lookup_server.api.openai.chat_schema import ChatRequest, chat_job
from lookup_server.api.openai.responses_schema import ResponseRequest, response_job
from lookup_server.api.openai.tokens import DetokenizeRequest, TokenizeRequest
from lookup_server.api.sampling_schema import SamplingRequest
from lookup_server.http.body import parse
from lookup_server.http.errors import ApiError
from tests.support.asking import user
from tests.support.sdk_types import Walk

DOCS = Path(__file__).parents[2].joinpath("docs", "api.md").read_text()
IGNORED = set(re.findall(r"`([\w.]+)`", DOCS.partition("## Ignored fields")[2].split("\n\n")[2]))  # its table
INPUTS = {"messages", "prompt", "input", "tokens"}  # Each route requires its own.
HEADERS = {"betas", "user_profile_id", "workspace_id"}  # The SDKs send these outside the body.
MEDIA = {"image_generation_call.result"}  # The same note stands in for any value.

CHAT = {"messages": user("Hi")}
BODIES = {
    ChatRequest: CHAT,
    completions.CompletionRequest: {"prompt": "Hello"},
    ResponseRequest: {"input": "Hi"},
    MessagesRequest: {**CHAT, "max_tokens": 9},
    CountRequest: CHAT,
    TokenizeRequest: CHAT,
    DetokenizeRequest: {"tokens": [1]},
}
JOBS = {
    ChatRequest: chat_job,
    completions.CompletionRequest: completions._job,
    ResponseRequest: response_job,
    MessagesRequest: messages_job,
}
SDK_TYPES = [
    (ChatRequest, chat_params.CompletionCreateParamsStreaming, "tools.function.strict"),
    (completions.CompletionRequest, completion_create_params.CompletionCreateParamsStreaming, "suffix"),
    (ResponseRequest, response_create_params.ResponseCreateParamsStreaming, "input.tools.function:parameters"),
    (ResponseRequest, beta_response_params.ResponseCreateParamsStreaming, "input.agent_message:author"),
    (MessagesRequest, message_create_params.MessageCreateParamsStreaming, "messages.content.citations.enabled"),
    (MessagesRequest, beta_message_params.MessageCreateParamsStreaming, "messages.content.content.text:text"),
    (CountRequest, message_count_tokens_params.MessageCountTokensParams, "thinking.enabled:budget_tokens"),
    (CountRequest, beta_count_params.MessageCountTokensParams, "output_config.task_budget"),
]

VLLM_FIELDS = """
    add_generation_prompt add_special_tokens allowed_token_ids bad_words best_of cache_salt chat_template
    chat_template_kwargs continue_final_message documents ec_transfer_params echo enable_response_messages
    guided_choice guided_decoding_backend guided_grammar guided_json guided_regex guided_whitespace_pattern ignore_eos
    include_reasoning include_stop_str_in_output kv_transfer_params length_penalty logits_processors logprob_token_ids
    media_io_kwargs min_p min_tokens mm_processor_kwargs previous_input_messages previous_response priority
    prompt_embeds prompt_logprobs repetition_detection repetition_penalty request_id return_mm_kwargs
    return_prompt_text return_token_ids return_token_offsets return_token_strs return_tokens_as_token_ids
    routed_experts_prompt_start session_id skip_special_tokens spaces_between_special_tokens stop_token_ids
    stream_interval structural_tag structured_outputs thinking_token_budget top_k truncate_prompt_tokens
    truncation_side use_beam_search vllm_xargs watermarking
"""
LLAMA_SERVER_FIELDS = """
    adaptive_decay adaptive_target add_special backend_sampling cache_prompt chat_format chat_parser content
    dry_allowed_length dry_base dry_multiplier dry_penalty_last_n dry_sequence_breakers dynatemp_exponent
    dynatemp_range generation_prompt grammar grammar_lazy grammar_triggers grammar_type id_slot image_data input_extra
    input_prefix input_suffix json_schema lora min_keep mirostat mirostat_eta mirostat_tau n_cache_reuse n_cmpl
    n_discard n_indent n_keep n_predict n_probs parse_special parse_tool_calls post_sampling_probs preserved_tokens
    reasoning_budget_end_tags reasoning_budget_message reasoning_budget_start_tag reasoning_budget_tokens
    reasoning_control reasoning_format repeat_last_n repeat_penalty response_fields return_progress return_tokens
    samplers speculative sse_ping_interval t_max_predict_ms tfs_z thinking_budget_tokens timings_per_token
    top_n_sigma typ_p typical_p verbose with_pieces xtc_probability xtc_threshold
"""

SEVEN = {"const": 7}
# A value that asks for something, for each field that makes part of a job.
ASKING = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"), 0.5),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty"), 1.5),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "num_predict"), 3),
    **dict.fromkeys(("top_k", "seed", "min_tokens", "repeat_last_n", "truncate_prompt_tokens", "n", "n_cmpl"), 3),
    **dict.fromkeys(("stream", "ignore_eos", "include_stop_str_in_output", "continue_final_message"), True),
    **dict.fromkeys(("cache_prompt", "skip_special_tokens"), False),
    **dict.fromkeys(("stop", "stop_sequences", "guided_choice"), ("x",)),
    **dict.fromkeys(("cache_salt", "guided_regex", "system", "instructions"), "x"),
    **dict.fromkeys(("grammar", "guided_grammar"), 'start: "x"'),
    **dict.fromkeys(("guided_json", "json_schema"), SEVEN),
    **dict.fromkeys(("reasoning_effort", "verbosity"), "low"),
    "logit_bias": {"7": 1},
    "stop_token_ids": [7],
    "prediction": {"content": "x"},
    "speculation": {"mode": "off"},
    "prompt_cache_options": {"prewarm": True},
    "structured_outputs": {"regex": "x"},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SEVEN}},
    "text": {"format": {"type": "json_schema", "schema": SEVEN}},
    "output_config": {"format": {"schema": SEVEN}},
    "output_format": {"schema": SEVEN},
    "reasoning": {"effort": "low"},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "enable_thinking": True,
    "chat_template_kwargs": {"start_thinking": True},
    "include": ["message.output_text.logprobs"],
}


def left_out(path, kind):
    """Media and their sources, and the tools that only the SDK's own provider can run."""
    if kind != "document" and medium_of(kind):
        return True
    if path[-1:] == ("source",):
        return kind not in ("text", "content")
    if path[-1:] in (("tools",), ("definition",), ("reference",), ("remove",)):
        return kind not in (None, "function", "custom", "namespace")
    return kind == "compaction"


def walk(schema, kind):
    result = Walk(schema, IGNORED | HEADERS | MEDIA, left_out)
    result.visit(kind, BODIES[schema])
    return result


@pytest.mark.parametrize(("schema", "kind", "nested"), SDK_TYPES, ids=[kind.__module__ for _, kind, _ in SDK_TYPES])
def test_no_field_of_an_sdk_is_dropped(schema, kind, nested):
    result = walk(schema, kind)
    assert sorted(result.dropped) == []
    assert nested in result.read


def test_a_field_that_an_sdk_gains_is_noticed():
    class Options(TypedDict, total=False):
        include_usage: bool
        louder: bool

    class Gained(TypedDict, total=False):
        stream_options: Options
        accent: str

    assert walk(ChatRequest, Gained).dropped == {"accent", "stream_options.louder"}


def known_fields():
    of_sdks = {name for _, kind, _ in SDK_TYPES for name in kind.__annotations__} - HEADERS
    of_routes = {name for schema in BODIES for name in schema.model_fields}
    return of_sdks | of_routes | {*VLLM_FIELDS.split(), *LLAMA_SERVER_FIELDS.split()}


@pytest.mark.parametrize("schema", BODIES, ids=lambda schema: schema.__name__)
def test_every_route_takes_or_refuses_every_field_that_anyone_knows(schema):
    others = known_fields() - IGNORED - INPUTS - schema.model_fields.keys()
    if schema is DetokenizeRequest:
        others -= SamplingRequest.model_fields.keys()  # It generates nothing.
    for name in others:
        with pytest.raises(ApiError) as raised:
            parse(json.dumps({**BODIES[schema], name: 7}).encode(), schema)
        assert raised.value.status == 400 and raised.value.param in (name, "n")
        assert raised.value.code == "unsupported_parameter"


def test_one_body_may_have_the_inputs_of_several_routes(hosted):
    body = {"messages": user("Said"), "prompt": "Written", "max_tokens": 1}
    assert hosted.request("POST", "/v1/completions", body)[0] == 200 and hosted.prompt == "Written"
    assert hosted.request("POST", "/v1/chat/completions", body)[0] == 200
    assert "Said" in hosted.prompt and "Written" not in hosted.prompt


@pytest.mark.parametrize("schema", JOBS, ids=lambda schema: schema.__name__)
def test_a_field_that_a_route_takes_changes_its_job(hosted, schema):
    def job(**fields):
        made = JOBS[schema](hosted.service, parse(json.dumps({**BODIES[schema], **fields}).encode(), schema))
        return made.prompts, made.params, made.stream, made.markers, made.keeps_stop_string

    plain = job()
    taken = ASKING.keys() & schema.model_fields.keys()
    assert [name for name in taken if job(**{name: ASKING[name]}) == plain] == []
    assert SamplingRequest.model_fields.keys() - taken == {"model", "stream_options", "truncation_side"}


def test_a_chat_with_tools_gives_the_engine_their_outline(hosted):
    def outline(**fields):
        body = json.dumps({"messages": user("Hi"), **fields}).encode()
        return chat_job(hosted.service, parse(body, ChatRequest)).params.outline

    function = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
    assert '{"name": "weather", "arguments": {"city": "0"}}' in outline(
        tools=[{"type": "function", "function": function}]
    )
    assert outline() is None
