"""Tiny models whose templates and tokens treat tools as each family's do."""

from transformers import LlamaTokenizer

from tests.support.models import TEMPLATE, byte_tokenizer, save_tiny_model

_HERMES = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ reasoning_effort }}\n"
    "{% if start_thinking %}<think>\n{% endif %}{% endif %}"
)
_LLAMA = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    "{% for c in m.tool_calls or [] %}"
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
_MISTRAL = (
    "{% if refuse %}{{ raise_exception('Not like this') }}{% endif %}"
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('The user must speak first') }}{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.content }}"
    "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('Ids have nine letters') }}"
    "{% endif %}{% if m.tool_calls %}CALLS{% endif %}<|im_end|>{% endfor %}"
)
_LISTED = "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
_NAMED = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
)
_RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<invoke>", "close": "</invoke>", "content": "json", "repeats": True},
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}

# Each one's template, its special tokens, and its other added tokens.
DIALECTS = {
    "plain": (TEMPLATE, [], []),
    "hermes": (_HERMES, [], ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "llama": (_LLAMA, ["<|python_tag|>"], []),
    "mistral": (_MISTRAL.replace("CALLS", _LISTED), ["[TOOL_CALLS]"], []),
    "mistral-named": (_MISTRAL.replace("CALLS", _NAMED), ["[TOOL_CALLS]", "[ARGS]"], []),
    "described": (_HERMES.replace("tool_call>", "invoke>"), ["<invoke>", "</invoke>"], []),
}


def sentencepiece_tokenizer():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokenizer = LlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    return tokenizer


def save_dialect(folder, name, model="llama"):
    template, special, added = DIALECTS[name]
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(added)
    if name == "llama":
        tokenizer.bos_token = "<|endoftext|>"
        tokenizer.add_bos_token = True
    if name == "described":
        tokenizer.response_template = _RESPONSE_TEMPLATE
    save_tiny_model(folder, model, settings={"vocab_size": 272, "max_position_embeddings": 2048})
    tokenizer.save_pretrained(folder)
    return folder
