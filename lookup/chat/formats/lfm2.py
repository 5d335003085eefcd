"""LFM2: a Python list of calls, [f(k='v')], between its markers."""

from lookup.chat.formats.base import Format
from lookup.chat.syntax.calls import NamedCall
from lookup.chat.syntax.literals import PythonArguments

FORMATS = (
    Format(
        name="lfm2",
        opener="<|tool_call_start|>",
        lead="[",
        call=NamedCall("%s", PythonArguments()),
        separator=", ",
        end="]<|tool_call_end|>",
        markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
)
