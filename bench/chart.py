"""The bar chart that every benchmark draws, as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

OURS = "#1f6feb"
# For what ours is compared with, in turn.
OTHERS = ("#9aa3ad", "#d29922", "#2da44e", "#8250df", "#cf222e", "#0a9aa8", "#bf3989", "#7d4e00")

WIDTH, MARGIN, BAR, GAP = 880, 12, 16, 10
# A generous width for a letter of the font.
LETTER = 7


@dataclass(frozen=True)
class Bar:
    value: float
    # Written after the bar.
    text: str


def bar_chart(
    title: str,
    series: Sequence[str],
    groups: Sequence[tuple[str, Sequence[Bar | None]]],
    *,
    ours: int = 0,
    one_scale: bool = False,
) -> str:
    """A group has a label and one bar, or None, for each of `series`. The series at index `ours` stands out.

    Each group's longest bar has the full width, unless all groups have one unit and so `one_scale`.
    """
    colours = [*OTHERS[:ours], OURS, *OTHERS[ours:]]
    every_bar = [bar for _, bars in groups for bar in bars if bar]
    left = 2 * MARGIN + LETTER * max(len(label) for label, _ in groups)
    room = WIDTH - left - 2 * MARGIN - LETTER * max(len(bar.text) for bar in every_bar)

    parts = [f'<text x="{MARGIN}" y="24" font-size="15" font-weight="bold">{escape(title)}</text>']
    x, y = MARGIN, 34
    for place, name in enumerate(series):
        if x + 18 + LETTER * len(name) > WIDTH:
            x, y = MARGIN, y + 20
        parts.append(f'<rect x="{x}" y="{y}" width="12" height="12" fill="{colours[place]}"/>')
        parts.append(f'<text x="{x + 18}" y="{y + 11}">{escape(name)}</text>')
        x += 36 + LETTER * len(name)

    y += 30
    for label, bars in groups:
        drawn = [(place, bar) for place, bar in enumerate(bars) if bar]
        longest = max(bar.value for bar in (every_bar if one_scale else [bar for _, bar in drawn])) or 1
        middle = y + BAR * len(drawn) // 2 + 3
        parts.append(f'<text x="{left - GAP}" y="{middle}" text-anchor="end">{escape(label)}</text>')
        for place, bar in drawn:
            length = max(1.0, room * bar.value / longest)
            parts.append(f'<rect x="{left}" y="{y}" width="{length:.1f}" height="{BAR - 2}" fill="{colours[place]}"/>')
            parts.append(f'<text x="{left + length + 6:.1f}" y="{y + 12}">{escape(bar.text)}</text>')
            y += BAR
        y += GAP

    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{y}" fill="#fff"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])
