"""DeepSeek: R1 and V3 put JSON in a code fence, V3.1 drops the fence, and later models write tags of their own."""

from dataclasses import replace

from lookup.chat.formats.base import Format
from lookup.chat.syntax.calls import JSON, NamedCall
from lookup.chat.syntax.tagged import TaggedArguments

_BEGIN = "<｜tool▁call▁begin｜>"
_SEP = "<｜tool▁sep｜>"
_END = "<｜tool▁call▁end｜>"
_BEGIN_ALL = "<｜tool▁calls▁begin｜>"
_END_ALL = "<｜tool▁calls▁end｜>"
_DSML = "｜DSML｜"

_FENCED = Format(
    name="deepseek-v3",
    opener=_BEGIN_ALL,
    call=NamedCall(f"{_BEGIN}function{_SEP}%s\n```json\n", JSON, f"\n```{_END}"),
    separator="\n",
    end=_END_ALL,
    markers=(_BEGIN_ALL, _END_ALL, _BEGIN, _SEP, _END),
)
_PLAIN = replace(_FENCED, name="deepseek-v3.1", call=NamedCall(f"{_BEGIN}%s{_SEP}", JSON, _END), separator="")


def _tagged(prefix: str, calls: str) -> Format:
    opener = f'<{prefix}parameter name="%s" string="true">'
    arguments = TaggedArguments(
        opener=opener, json_opener=opener.replace("true", "false"), closer=f"</{prefix}parameter>", after="\n"
    )
    return Format(
        name="deepseek-dsml",
        opener=f"<{prefix}{calls}>",
        lead="\n",
        call=NamedCall(f'<{prefix}invoke name="%s">\n', arguments, f"</{prefix}invoke>"),
        separator="\n",
        end=f"\n</{prefix}{calls}>",
        markers=(_DSML,),
    )


FORMATS = (
    _FENCED,
    _PLAIN,
    _tagged(_DSML, "function_calls"),
    _tagged(_DSML, "tool_calls"),
    _tagged(f"{_DSML} ", "calls"),
)
