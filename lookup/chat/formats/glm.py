"""GLM 4.5 and later, and Laguna: <tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>."""

from lookup.chat.formats.base import Format
from lookup.chat.syntax.calls import NamedCall
from lookup.chat.syntax.tagged import TaggedArguments


def _format(gap: str) -> Format:
    """GLM 4.5 and 4.6 put each part on a line of its own."""
    arguments = TaggedArguments(opener=f"<arg_key>%s</arg_key>{gap}<arg_value>", closer="</arg_value>", after=gap)
    return Format(
        name="glm",
        opener="<tool_call>",
        call=NamedCall(f"%s{gap}", arguments, "</tool_call>"),
        separator=f"{gap}<tool_call>",
        markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        stops=("<|observation|>",),
    )


FORMATS = (_format(""), _format("\n"))
