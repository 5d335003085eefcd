"""Qwen3-Coder, Qwen3.5 and later, and Nemotron 3: <tool_call><function=f><parameter=k>v</parameter>..."""

from dataclasses import replace

from lookup.chat.formats.hermes import HERMES
from lookup.chat.syntax.calls import NamedCall
from lookup.chat.syntax.tagged import TaggedArguments

_ARGUMENTS = TaggedArguments(opener="<parameter=%s>", pad="\n", closer="</parameter>", after="\n")
_CALL = NamedCall("<function=%s>\n", _ARGUMENTS, "</function>")
FORMATS = (replace(HERMES, name="qwen-coder", call=_CALL, unopened="<function="),)
