"""`lookup serve`: gathers each model's flags from the command line, the environment and the config file."""

import copy
import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from lookup import LoadError
from lookup_server.cli.config_file import ConfigFile, Table, read_config
from lookup_server.cli.peer_environment import read_environment
from lookup_server.cli.peer_flags import Translation, translate
from lookup_server.cli.serve import Settings

logger = logging.getLogger(__name__)

# These are the whole server's, so a model's table can't have them.
_SERVER_FLAGS = (
    "--host",
    "--port",
    "--api-key",
    "--api-key-file",
    "--allowed-host",
    "--allowed-media-domains",
    "--cors-origin",
    "--no-playground",
    "--engine-process",
    "--log-level",
)
# These describe one model. Outside a table they are the first model's, and any other flag is every model's.
_FIRST_MODEL_FLAGS = (
    "--task",
    "--revision",
    "--served-model-name",
    "--alias",
    "--draft-model",
    "--lora-modules",
    "--lora",
    "--mmproj",
    "--mm-processor-kwargs",
    "--corpus",
    "--history",
    "--chat-template",
)


class ServeCommand(TyperCommand):
    """The parser would stop at the first bad flag, so it gets only the good ones. The others are reported together."""

    _tables: list[Table]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours = self._options(ctx)
        file = dict(self._translate(ctx, args).settings).get("--config") or os.environ.get("LOOKUP_CONFIG")
        switches = [flag for flag, option in ours.items() if option.is_flag]
        config = read_config(Path(file), switches) if file else ConfigFile()
        self._tables = config.models
        implied, refusals = read_environment()
        translation = self._over_file(ctx, config.shared, implied + args)
        translation.refusals += refusals
        accepted = [flag if value is None else f"{flag}={value}" for flag, value in self._valid(ctx, translation)]
        ctx.obj = translation
        return super().parse_args(ctx, [*accepted, "--", *translation.positional])

    def invoke(self, ctx: Any) -> None:
        shared: Translation = ctx.obj
        shared_values = dict(ctx.params)
        tables = [Table([f"--model={model}"]) for model in self._named_models(ctx)] + self._tables
        found: list[Settings] = []
        for number, table in enumerate(tables or [Table()]):
            translation = self._translate(ctx, table.arguments, _inherited(shared, is_first=number == 0))
            own_values = self._own_values(ctx, table, translation)
            model = own_values.pop("model_flag", None)
            if tables and not model:
                translation.refusals.append('Each [[models]] table of --config needs model = "NAME".')
            ctx.params = shared_values | own_values | {"models": [model] if model else None}
            for flag in _FIRST_MODEL_FLAGS if number else ():
                option = self._options(ctx)[flag]
                ctx.params[option.name] = own_values.get(option.name or "", option.default)
            ctx.obj = translation
            settings: Settings = super().invoke(ctx)
            if settings.model:
                own = dataclasses.replace(settings.model, own_options=frozenset(own_values))
                settings = dataclasses.replace(settings, model=own)
            found.append(settings)
            shared.refusals += translation.refusals
            shared.needless += translation.needless
        _start(found, shared)

    def _options(self, ctx: Any) -> dict[str, TyperOption]:
        return {name: each for each in self.get_params(ctx) if isinstance(each, TyperOption) for name in each.opts}

    def _translate(self, ctx: Any, arguments: list[str], into: Translation | None = None) -> Translation:
        return translate(arguments, {flag: not option.is_flag for flag, option in self._options(ctx).items()}, into)

    def _over_file(self, ctx: Any, table: Table, arguments: list[str]) -> Translation:
        """A flag on the command line replaces the file's."""
        translation = self._translate(ctx, table.arguments)
        from_file = translation.settings
        translation.settings = []
        self._translate(ctx, arguments, translation)
        replaced = {flag for flag, _ in translation.settings} | ({"--model"} if translation.positional else set())
        translation.settings += [(flag, value) for flag, value in from_file if flag not in replaced]
        return translation

    def _valid(self, ctx: Any, translation: Translation) -> list[tuple[str, str | None]]:
        """The settings that the parser will take. The others join the refusals."""
        ours = self._options(ctx)
        valid = []
        for flag, value in translation.settings:
            try:
                if value is not None:
                    ours[flag].process_value(ctx, [value] if ours[flag].multiple else value)
                valid.append((flag, value))
            except typer.BadParameter as error:
                translation.refusals.append(f"{flag}: {error.message}")
        return valid

    def _named_models(self, ctx: Any) -> list[str]:
        """Those that no table of the config file has."""
        models = [model for model in ctx.params["models"] or () if model]
        if flagged := ctx.params["model_flag"]:
            if models not in ([], [flagged]):
                ctx.obj.refusals.append(
                    f"Both --model {flagged} and an argument name a model. Name one, or give them all as arguments."
                )
            return [flagged]
        if not (models or self._tables) and (model := os.environ.get("LOOKUP_MODEL")):
            return [model]
        return models

    def _own_values(self, ctx: Any, table: Table, translation: Translation) -> dict[str, Any]:
        """What a model's table sets, by the names of `serve`'s parameters."""
        ours = self._options(ctx)
        given: dict[str, list[Any]] = {flag: [False] for flag in table.switched_off}
        for flag, value in self._valid(ctx, translation):
            given.setdefault(flag, []).append(True if value is None else value)
        values = {}
        for flag, each in given.items():
            option = ours[flag]
            if flag in _SERVER_FLAGS:
                translation.refusals.append(f"{flag[2:]} is the whole server's. Put it above the first [[models]].")
            elif option.name and option.expose_value:
                values[option.name] = option.process_value(ctx, each if option.multiple else each[-1])
        return values


def _inherited(shared: Translation, is_first: bool) -> Translation:
    """What a model takes from the peers' flags that have no parameter of ours."""
    translation = Translation(hub_variables=shared.hub_variables, template_variables=dict(shared.template_variables))
    if is_first:
        translation.conditional = list(shared.conditional)
        translation.hub_file = shared.hub_file
        translation.drafter = copy.deepcopy(shared.drafter)
    return translation


def _start(found: list[Settings], translation: Translation) -> None:
    from lookup_server.launch import launch

    models = [settings.model for settings in found if settings.model]
    server = found[0].server
    refusals = translation.refusals
    if len(found) > 1 and server.own_process is False:
        refusals.append("With several models each has its own process. Leave out --engine-process off.")
    histories = [Path(each.options.history).expanduser().resolve() for each in models if each.options.history]
    if len(set(histories)) < len(histories):
        refusals.append("Two models have the same --history file. Give each its own.")
    if refusals:
        raise LoadError("\nlookup: ".join(dict.fromkeys(refusals)))
    if translation.needless:
        logger.info("These flags are not needed here: %s.", ", ".join(dict.fromkeys(translation.needless)))
    if "--lora" in dict(translation.settings):
        logger.info("An adapter applies only to requests that name it as their `model`.")
    launch(models, server)
