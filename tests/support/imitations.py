"""Small templates that write calls and reasoning as a family's does, for the families that `trl` has none of."""


def _template(calls, opening=""):
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


def _each_call(call, separator):
    return "{% for c in m.tool_calls %}{{ '' if loop.first else '" + separator + "' }}" + call + "{% endfor %}"


_TAGGED = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>"
)
IMITATIONS = {
    "granite4": _template(_each_call("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", "\n")),
    "lfm3": _template(_each_call(_TAGGED, "\n\n"), "<think>{{ '</think>' if enable_thinking is false else '' }}"),
    "nemotron_nano_2": _template(
        "<TOOLCALL>[" + _each_call("{{ c.function | tojson }}", ", ") + "]</TOOLCALL>", "<think>\n"
    ),
}
