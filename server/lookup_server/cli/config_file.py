"""Reads the TOML file of `lookup serve --config`. Its keys are flags, so each table becomes a command line."""

import json
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lookup import LoadError
from lookup_server.cli.values import read_text


@dataclass
class Table:
    arguments: list[str] = field(default_factory=list)
    switched_off: list[str] = field(default_factory=list)  # our switches that it sets to false


@dataclass
class ConfigFile:
    shared: Table = field(default_factory=Table)  # the keys at the top
    models: list[Table] = field(default_factory=list)


def read_config(file: Path, switches: Collection[str]) -> ConfigFile:
    """`switches` are our flags that take no value. Raises LoadError."""
    try:
        document = tomllib.loads(read_text("--config", file.expanduser()))
    except tomllib.TOMLDecodeError as error:
        hint = " vLLM's YAML has the same keys: write each as key = value." if file.suffix in (".yaml", ".yml") else ""
        raise LoadError(f"--config {file} is not valid TOML: {error}.{hint}") from None
    document = {key.lower(): value for key, value in document.items()}
    models = document.pop("models", [])
    are_tables = isinstance(models, list) and all(isinstance(each, dict) for each in models)
    if not (are_tables and isinstance(document.get("model", ""), str)):
        raise LoadError(f'In --config {file}, start each model with [[models]], and then model = "NAME".')
    return ConfigFile(_table(document, switches), [_table(each, switches) for each in models])


def _table(keys: Mapping[str, Any], switches: Collection[str]) -> Table:
    table = Table()
    for key, value in keys.items():
        flag = f"--{key.lower().replace('_', '-').lstrip('-')}"
        if flag == "--config":
            raise LoadError("A config file can't name another.")
        if value is True:
            table.arguments.append(flag)
        elif value is False and flag in switches:
            table.switched_off.append(flag)
        elif value is False:
            table.arguments.append(f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}")
        elif flag == "--lora-modules" and isinstance(value, dict) and not {"name", "path"} <= value.keys():
            table.arguments += [f"{flag}={name}={path}" for name, path in value.items()]
        else:
            values = value if isinstance(value, list) else [value]
            if not values and flag == "--api-key":
                values = [""]  # It is refused, since it would leave the server open.
            table.arguments += [f"{flag}={_text(each)}" for each in values]
    return table


def _text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
