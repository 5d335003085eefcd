"""The server's API keys. A setting that is given but holds no key is refused, since it would leave the server open."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from lookup import LoadError
from lookup_server.cli.values import read_text

logger = logging.getLogger(__name__)

PEER_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")


def api_keys(lists: Sequence[str], file: Path | None) -> list[str]:
    """From --api-key and --api-key-file, or else from the variables of vLLM and llama-server."""
    keys = [key for each in lists for key in _nonblank("--api-key", each.split(","))]
    if not keys and (variable := os.environ.get("LOOKUP_API_KEY")):  # The parser takes mere spaces for no value.
        keys = _nonblank("LOOKUP_API_KEY", [variable])
    if file:
        keys += _read_keys("--api-key-file", file)
    variables = [name for name in PEER_KEY_VARIABLES if os.environ.get(name)]
    if variables and keys:
        logger.warning("Not using %s, since --api-key or --api-key-file is set.", " and ".join(variables))
    elif variables:
        keys = [key for name in variables for key in _keys_in_variable(name)]
        logger.info("Clients must send an API key from %s.", " or ".join(variables))
    return keys


def _keys_in_variable(name: str) -> list[str]:
    value = os.environ[name]
    if name == "LLAMA_ARG_API_KEY_FILE":
        return _read_keys(name, Path(value))
    return _nonblank(name, [value] if name == "VLLM_API_KEY" else value.split(","))  # vLLM's is always one key.


def _read_keys(setting: str, file: Path) -> list[str]:
    lines = read_text(setting, file).splitlines()
    return _nonblank(f"{setting} {file}", [line for line in lines if not line.lstrip().startswith("#")])


def _nonblank(setting: str, texts: list[str]) -> list[str]:
    keys = [text.strip() for text in texts if text.strip()]
    if not keys:
        raise LoadError(f"{setting} is empty. Give a key, or leave it out to let every client in.")
    return keys
