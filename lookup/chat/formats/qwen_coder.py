"""Qwen3-Coder, Qwen3.5 and later, Nemotron 3 and LFM3: <tool_call><function=f><parameter=k>v</parameter>..."""

from dataclasses import replace

from lookup.chat.formats.hermes import HERMES
from lookup.chat.syntax.calls import NamedCall
from lookup.chat.syntax.tagged import TaggedArguments

_ARGUMENTS = TaggedArguments(opener="<parameter=%s>", pad="\n", closer="</parameter>", after="\n")
_CALL = NamedCall("<function=%s>\n", _ARGUMENTS, "</function>")
_FORMAT = replace(HERMES, name="qwen-coder", call=_CALL, unopened="<function=")
# LFM3 leaves an empty line between calls.
FORMATS = (_FORMAT, replace(_FORMAT, separator="\n</tool_call>\n\n<tool_call>\n"))
