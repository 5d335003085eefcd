"""Decode speed by bucket, as an SVG bar chart. It needs matplotlib, which is optional."""

import importlib.util
import io
import warnings
from collections.abc import Sequence

from lookup_server.bench.figures import Row, loop_counts
from lookup_server.bench.report import printable
from lookup_server.bench.results import Part, Results

_ROOT = '<svg xmlns="http://www.w3.org/2000/svg"'
OPENING = f'{_ROOT} class="lookup-bench"'  # by which a later run knows that it may overwrite the file

_SPECULATING = "#0969da"
_MODE_COLOURS = {"off": "#80b8f5", "lookup": "#4493f8", "drafter": "#1fb6cf"}
_PEER = "#afb8c1"


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw_chart(results: Results, rows: Sequence[Row]) -> str | None:
    """On white, so that it reads the same on a dark page. All bars share one scale, from zero."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row.part is Part.FIRST_TURNS and row.decode_tokens_per_second:
            groups.setdefault(row.group, []).append(row)
    if not groups or not can_draw():
        return None
    import matplotlib
    from matplotlib.figure import Figure

    colours = {each["name"]: _colour(each) for each in results.entrants}
    loops = loop_counts(results)
    model = str(results.entrants[0]["body"]["model"]).rstrip("/").rpartition("/")[2]
    caption = ["One request at a time, cold", results.settings.get("hardware"), f"ratios to {_short(results.names[0])}"]
    heights = [len(group) for group in groups.values()]
    drawing = io.StringIO()
    style = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "text.usetex": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The viewer's fonts draw the text.
        figure = Figure((8.5, 0.9 + 0.24 * sum(heights) + 0.35 * len(heights)), layout="constrained")
        figure.suptitle(f"Decode tokens per second, {_short(model)}", fontweight="bold")
        figure.supxlabel(printable("; ".join(filter(None, caption))), fontsize="small", color="#59636e")
        panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for panel, (name, group) in zip(panels, groups.items(), strict=True):
            count = f"{group[0].prompts} prompt{'s' * (group[0].prompts != 1)}"
            if (Part.FIRST_TURNS, name) in loops:
                looped, _ = loops[Part.FIRST_TURNS, name]
                count += f", without {looped} that looped"
            speeds = [row.decode_tokens_per_second for row in group]
            fills = [colours[row.entrant] for row in group]
            labels = [_label(row, group[0].prompts) for row in group]
            panel.bar_label(panel.barh(range(len(group)), speeds, color=fills), labels, padding=4)
            panel.set_title(f"{_short(name)}, {count}", loc="left", fontsize="medium", fontweight="bold")
            panel.set_yticks(range(len(group)), [_short(row.entrant) for row in group])
            panel.set(frame_on=False, xticks=[], xmargin=0.2, yinverted=True)
            panel.tick_params(length=0)
        figure.savefig(drawing, format="svg", facecolor="white", metadata={"Date": None, "Creator": None})
    return OPENING + drawing.getvalue().partition("<svg")[2].replace(_ROOT.removeprefix("<svg"), "", 1)


def _label(row: Row, prompts: int) -> str:
    ratio = f" ({row.decode_speedup.ratio:.2f}\N{MULTIPLICATION SIGN})" if row.decode_speedup else ""
    fewer = f", on {row.prompts} of them" if row.prompts < prompts else ""
    return f"{row.decode_tokens_per_second:.1f}{ratio}{fewer}"


def _colour(entrant: dict[str, object]) -> str:
    body = entrant["body"]
    if not entrant["is_lookup"]:
        return _PEER
    speculation = body.get("speculation") if isinstance(body, dict) else None
    return next((colour for mode, colour in _MODE_COLOURS.items() if speculation == {"mode": mode}), _SPECULATING)


def _short(name: str) -> str:
    return printable(name if len(name) <= 40 else name[:39] + "\N{HORIZONTAL ELLIPSIS}")
