"""Turns a reasoning effort into whatever switches a chat template has."""

from collections.abc import Callable
from typing import Any

from lookup.chat.capabilities import TemplateCapabilities
from lookup.text.tokenizer import Tokenizer

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_LEVEL_NAMES = ("reasoning_effort", "reasoning_strength")
_SWITCHES: dict[str, Callable[[str], Any]] = {
    "enable_thinking": lambda effort: effort != "none",
    "thinking": lambda effort: effort != "none",
    "thinking_budget": lambda effort: 0 if effort == "none" else -1,
    "low_effort": lambda effort: effort in ("minimal", "low"),
    "medium_effort": lambda effort: effort in ("minimal", "low", "medium"),
}


class Efforts:
    def __init__(self, tokenizer: Tokenizer, capabilities: TemplateCapabilities) -> None:
        def render(**variables: Any) -> str:
            messages = capabilities.in_parts([{"role": "user", "content": "?"}])
            return tokenizer.try_template(messages, add_generation_prompt=True, **variables)

        def levels(name: str) -> tuple[str, ...]:
            """A template refuses a level that it doesn't know, or takes its default, or prints any word."""
            unknown = render(**{name: "unheard"}).lower()
            if "unheard" in unknown:
                return capabilities.form.efforts or LEVELS
            prompts = {level: render(**{name: level}).lower() for level in LEVELS}
            known = [level for level, text in prompts.items() if text and (text != unknown or level in text)]
            return tuple(known) if len(set(prompts.values())) > 1 else ()

        self._switches = {
            name: value
            for name, value in _SWITCHES.items()
            if len({render(**{name: value(effort)}) for effort in ("none", "low", "high")}) > 1
        }
        self._levels = {name: known for name in _LEVEL_NAMES if (known := levels(name))}

    def variables(self, effort: str | None) -> dict[str, Any]:
        """A level that the template lacks becomes the nearest that it has. A word of the model's own is passed on."""
        if effort not in LEVELS:
            return {_LEVEL_NAMES[0]: effort} if effort else {}

        def distance(level: str) -> tuple[bool, float]:
            return (level == "none") != (effort == "none"), abs(LEVELS.index(level) - LEVELS.index(effort) - 0.1)

        nearest = {name: min(known, key=distance) for name, known in self._levels.items()}
        return {**{name: value(effort) for name, value in self._switches.items()}, **nearest}
