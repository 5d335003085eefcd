"""Olmo 3: a Python call on each line, within <function_calls>."""

from lookup.chat.formats.base import Format
from lookup.chat.syntax.calls import NamedCall
from lookup.chat.syntax.literals import PythonArguments

FORMATS = (
    Format(
        name="olmo3",
        opener="<function_calls>",
        call=NamedCall("%s", PythonArguments(quote='"')),
        separator="\n",
        end="</function_calls>",
        markers=("<function_calls>", "</function_calls>"),
    ),
)
