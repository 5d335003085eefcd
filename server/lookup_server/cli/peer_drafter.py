"""Finds the trained drafter that a command line for vLLM or llama-server names. Its other settings are needless."""

import json
import re
from dataclasses import dataclass, field

_CONFIG_FLAGS = ("--speculative-config", "-sc")
_KEYS = {
    **dict.fromkeys(("--spec-model", "--speculative-model", "-md", "--model-draft", "--spec-draft-model"), "model"),
    **dict.fromkeys(("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf"), "repository"),
    **dict.fromkeys(("--spec-method", "--spec-type"), "method"),
}
DRAFTER_FLAGS = (*_CONFIG_FLAGS, *_KEYS)

# vLLM also takes these methods in place of a model's name.
_LOOKUP_METHODS = r"\[?ngram([-_]\w+)*\]?|suffix"
_TRAINED_METHODS = r"draft([-_]model|-simple)?|(draft-)?(eagle3|dflash|dspark|(\w+_)?mtp)"


@dataclass(frozen=True)
class _Setting:
    key: str  # as in vLLM's JSON
    value: object
    written: str


@dataclass
class PeerDrafter:
    _settings: list[_Setting] = field(default_factory=list)

    def read(self, given: str, flag: str, value: str) -> None:
        """`flag` is one of DRAFTER_FLAGS, and `given` is how it was spelled."""
        written = " ".join([given, *value.split()])
        if flag in _KEYS:
            self._settings.append(_Setting(_KEYS[flag], value, written))
        elif key := given.partition(".")[2]:
            self._settings.append(_Setting(key.replace("-", "_"), value, written))
        elif (config := _json_object(value)) is None:
            self._settings.append(_Setting("", value, f"{written} (it is not a JSON object, so it names no drafter)"))
        else:
            self._settings += [_Setting(key, each, f"{given}.{key} {each}") for key, each in config.items()]

    def name(self, target: str | None) -> str | None:
        """The value for `--draft-model`. A head that comes with the target needs none."""
        name = self._last("model")
        if repository := self._last("repository"):
            name = f"{repository.partition(':')[0]}:{name}" if name else repository
        if not name or re.fullmatch(_LOOKUP_METHODS, name) or self._methods() == ["none"] or self._unsupported():
            return None
        wants_draft_model = any(re.fullmatch("draft[-_](model|simple)", method) for method in self._methods())
        if target and name in (target, target.partition(":")[0]) and not wants_draft_model:
            return None
        return name

    def needless(self, is_used: bool) -> list[str]:
        """`is_used` says whether the drafter that they name is loaded."""
        unsupported = self._unsupported()
        found = []
        for setting in self._settings:
            names_drafter = setting.key in ("model", "repository")
            if names_drafter and unsupported:
                found.append(f"{setting.written} (not loaded: {unsupported} is not supported)")
            elif not (names_drafter and is_used) and (setting.key, setting.value) != ("method", "none"):
                found.append(setting.written)
        return found

    def _last(self, key: str) -> str | None:
        values = [setting.value for setting in self._settings if setting.key == key]
        return str(values[-1]) if values and values[-1] else None

    def _methods(self) -> list[str]:
        """llama-server takes a list, and adds up the lists of a repeated flag."""
        lists = (str(setting.value) for setting in self._settings if setting.key == "method" and setting.value)
        return [method.strip().lower() for each in lists for method in each.split(",")]

    def _unsupported(self) -> str | None:
        """The method, if it needs a kind of drafter that doesn't run here. The server then starts without it."""
        if (self._last("parallel_drafting") or "").lower() == "true":
            return "parallel drafting"
        methods = [method for method in self._methods() if not re.fullmatch(f"none|{_LOOKUP_METHODS}", method)]
        if methods and not any(re.fullmatch(_TRAINED_METHODS, method) for method in methods):
            return methods[0]
        return None


def _json_object(text: str) -> dict[str, object] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
