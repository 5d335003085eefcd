"""The top-level fields that can change an answer, and that some route or every route does not implement.

A route refuses each one that its schema does not declare, unless the value is one of those listed here, which ask for
nothing. The fields that can't change an answer are listed in docs/api.md. A test holds both lists to the SDKs' types.
"""

from typing import Any

EMPTY: tuple[Any, ...] = ("", [], {})
OFF = (0,)  # and false
NEVER = ()

_OF_SOME_ROUTES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("suffix", "system", "instructions"), EMPTY),
    **dict.fromkeys(("tools", "documents", "chat_template_kwargs", "reasoning", "thinking"), EMPTY),
    **dict.fromkeys(("output_config", "output_format"), EMPTY),
    **dict.fromkeys(("echo", "logprobs", "top_logprobs", "add_special_tokens"), OFF),
    **dict.fromkeys(("return_token_ids", "return_token_sources", "return_tokens_as_token_ids"), OFF),
    **dict.fromkeys(("continue_final_message", "add_generation_prompt"), OFF),
    **dict.fromkeys(("enable_thinking", "reasoning_effort"), NEVER),
    **dict.fromkeys(("n", "n_cmpl"), (1,)),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),  # It is refused with the tools that it is about.
    "verbosity": ("medium",),
    "text": ({}, {"format": {"type": "text"}}),
    "truncation": ("disabled",),
    "include": ([], ["reasoning.encrypted_content"]),
    # Gateways pass Claude Code's own value on to other APIs.
    "context_management": ([], {}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
}

_OF_OPENAI: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "moderation", "web_search_options", "previous_response_id", "conversation"), NEVER),
    "background": OFF,
    "best_of": (1,),
    "function_call": ("none",),
    "functions": EMPTY,
    "modalities": (["text"],),
    "multi_agent": ({"enabled": False},),
}

_OF_ANTHROPIC: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("compaction", "container", "thread"), NEVER),
    "mcp_servers": EMPTY,
    "resumption": ({"type": "disabled"},),
}

_OF_VLLM: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("bad_words", "logits_processors", "structural_tag", "guided_whitespace_pattern"), EMPTY),
    **dict.fromkeys(("chat_template", "prompt_embeds", "vllm_xargs", "repetition_detection"), EMPTY),
    **dict.fromkeys(("logprob_token_ids", "previous_input_messages", "previous_response"), EMPTY),
    **dict.fromkeys(("allowed_token_ids", "prompt_logprobs"), NEVER),
    **dict.fromkeys(("use_beam_search", "watermarking", "enable_response_messages"), OFF),
    **dict.fromkeys(("return_prompt_text", "return_token_offsets", "return_token_strs"), OFF),
    "length_penalty": (1,),
    "include_reasoning": (True,),
    "thinking_token_budget": (-1,),
}

_OF_LLAMA_SERVER: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "grammar_lazy"), OFF),
    **dict.fromkeys(("n_probs", "n_indent", "post_sampling_probs", "return_tokens"), OFF),
    **dict.fromkeys(("add_special", "with_pieces"), OFF),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("adaptive_target", "thinking_budget_tokens", "reasoning_budget_tokens"), (-1,)),
    **dict.fromkeys(("lora", "samplers", "grammar_triggers", "grammar_type", "preserved_tokens"), EMPTY),
    **dict.fromkeys(("chat_parser", "generation_prompt", "response_fields", "image_data"), EMPTY),
    **dict.fromkeys(("input_prefix", "input_suffix", "input_extra", "content"), EMPTY),
    **dict.fromkeys(("parse_special", "parse_tool_calls"), (True,)),
    "chat_format": NEVER,
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
}

UNSUPPORTED = _OF_SOME_ROUTES | _OF_OPENAI | _OF_ANTHROPIC | _OF_VLLM | _OF_LLAMA_SERVER
