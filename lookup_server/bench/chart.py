"""Decode speed by bucket, as an SVG bar chart."""

from collections.abc import Sequence
from html import escape

from lookup_server.bench.figures import Row, loop_counts
from lookup_server.bench.report import printable
from lookup_server.bench.results import Part, Results

OPENING = '<svg xmlns="http://www.w3.org/2000/svg" class="lookup-bench"'

_WIDTH, _MARGIN, _BAR, _LINE, _CHARACTER = 760, 20, 15, 20, 7
_INK, _FAINT = "#1f2328", "#59636e"
_SPECULATING, _PLAIN, _PEER = "#0969da", "#80b8f5", "#afb8c1"


def draw_chart(results: Results, rows: Sequence[Row]) -> str | None:
    """On its own white card, so that it reads the same on a dark page. All bars share one scale, from zero."""
    bars = [(row, speed) for row in rows if row.part is Part.FIRST_TURNS and (speed := row.decode_tokens_per_second)]
    if not bars:
        return None
    colours = {entrant["name"]: _colour(entrant) for entrant in results.entrants}
    left = _MARGIN + 12 + _CHARACTER * max(len(_short(row.entrant)) for row, _ in bars)
    scale = (_WIDTH - left - 110) / max(speed for _, speed in bars)
    model = str(results.entrants[0]["body"]["model"]).rstrip("/").rpartition("/")[2]
    title = f"Decode tokens per second, {_short(model)}"
    caption = ["One request at a time, cold", results.settings.get("hardware"), f"ratios to {_short(results.names[0])}"]
    shapes = [
        _text(_MARGIN, 32, title, 'font-size="16" font-weight="600"'),
        _text(_MARGIN, 52, "; ".join(filter(None, caption)), f'font-size="12" fill="{_FAINT}"'),
    ]
    y, group, loops = 58, None, loop_counts(results)
    for row, speed in bars:
        if row.group != group:
            group, y = row.group, y + _LINE + 14
            count = f"{row.prompts} prompt{'s' * (row.prompts != 1)}"
            if (row.part, group) in loops:
                count += f", without {loops[row.part, group][0]} that looped"
            shapes.append(_text(_MARGIN, y - 8, f"{_short(group)}, {count}", 'font-weight="600"'))
        width, colour = speed * scale, colours[row.entrant]
        ratio = f" ({row.decode_speedup.ratio:.2f}\N{MULTIPLICATION SIGN})" if row.decode_speedup else ""
        shapes += [
            _text(left - 8, y + 12, _short(row.entrant), 'text-anchor="end"'),
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="{_BAR}" rx="2" fill="{colour}"/>',
            _text(left + width + 6, y + 12, f"{speed:.1f}{ratio}", 'font-weight="600"' * (colour == _SPECULATING)),
        ]
        y += _LINE
    size = f'width="{_WIDTH}" height="{y + _MARGIN}"'
    font = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}"'
    head = [
        f'{OPENING} {size} viewBox="0 0 {_WIDTH} {y + _MARGIN}" role="img" {font}>',
        f"<title>{escape(printable(title))}</title>",
        f'<rect {size} rx="8" fill="#fff"/>',
    ]
    return "\n".join([*head, *shapes, "</svg>\n"])


def _colour(entrant: dict[str, object]) -> str:
    body = entrant["body"]
    if not entrant["is_lookup"]:
        return _PEER
    return _PLAIN if isinstance(body, dict) and body.get("speculation") == {"mode": "off"} else _SPECULATING


def _short(name: str) -> str:
    return name if len(name) <= 40 else name[:39] + "\N{HORIZONTAL ELLIPSIS}"


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(printable(text))}</text>'
