"""The environment variables of vLLM and llama-server. Those that protect a server are honoured or refused.

A KV cache in q8_0 is honoured too, since a machine may have no room for a wider one. The others are not read: they may
be meant for a llama-server on the same machine, and LLAMA_ARG_HOST would open this server to the network. keys.py reads
the API keys.
"""

import logging
import os
import re

from lookup_server.cli.keys import PEER_KEY_VARIABLES
from lookup_server.cli.peer_table import NO_TLS, USE_PROXY

logger = logging.getLogger(__name__)

_OFF = "0|off|false|disabled"
_ON = "1|on|true|enabled"
# A variable, the values that turn its protection on, and the flag that does the same.
_HONOURED = {
    "LLAMA_ARG_CACHE_PROMPT": (_OFF, "--no-cache-prompt"),
    "LLAMA_ARG_NO_CACHE_PROMPT": (".+", "--no-cache-prompt"),
    "LLAMA_ARG_UI": (_OFF, "--no-ui"),
    "LLAMA_ARG_WEBUI": (_OFF, "--no-ui"),
    "LLAMA_ARG_NO_UI": (".+", "--no-ui"),
    "LLAMA_ARG_NO_WEBUI": (".+", "--no-ui"),
    "LLAMA_ARG_MMPROJ_AUTO": (_OFF, "--no-mmproj"),
    "LLAMA_ARG_NO_MMPROJ_AUTO": (".+", "--no-mmproj"),
    "LLAMA_ARG_NO_MMPROJ": (".+", "--no-mmproj"),
    "LLAMA_ARG_OFFLINE": (_ON, "--offline"),
    "LLAMA_OFFLINE": (_ON, "--offline"),
}
_CACHE_TYPES = ("LLAMA_ARG_CACHE_TYPE_K", "LLAMA_ARG_CACHE_TYPE_V")
# Patterns, so that a variable that either project adds later is refused too.
_REFUSED = {
    r"LLAMA_ARG_(\w+_)?(SSL|TLS)(_\w+)?": NO_TLS,
    r"LLAMA_ARG_(\w+_)?(KEYS?|AUTH\w*|PASSWORD|SECRET)(_\w+)?": "Pass --api-key.",
    r"LLAMA_ARG_API_PREFIX": USE_PROXY,
    r"VLLM_(HTTP_MAX_\w+|MAX_(N_SEQUENCES|COMPLETION_PROMPTS|STOP_\w+|TOKENIZE_TOKENS))": "The limits are fixed.",
}


def read_environment() -> tuple[list[str], list[str]]:
    """Returns the flags that the variables stand for, and the refusals."""
    flags: list[str] = []
    refusals: list[str] = []
    unread: list[str] = []
    for name, value in sorted(os.environ.items()):
        if not value or name in PEER_KEY_VARIABLES:
            continue
        remedies = [remedy for pattern, remedy in _REFUSED.items() if re.fullmatch(pattern, name)]
        if name in _HONOURED:
            values, flag = _HONOURED[name]
            if re.fullmatch(values, value.strip(), re.IGNORECASE):
                flags.append(flag)
        elif name in _CACHE_TYPES and value.strip().lower() == "q8_0" and not os.environ.get("LOOKUP_KV_CACHE_DTYPE"):
            flags.append("--kv-cache-dtype=int8")
        elif remedies:
            refusals.append(f"{name} is not supported. {remedies[0]} Then unset it.")
        elif name.startswith("LLAMA_ARG_"):
            unread.append(name)
    if unread:
        logger.warning("These variables are not read: %s. Pass flags, or LOOKUP_ variables.", ", ".join(unread))
    return flags, refusals
