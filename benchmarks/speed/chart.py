"""The README's chart. It has no background, and only mid-tones, so that it reads on light and dark pages."""

from html import escape
from math import ceil

from .report import quartiles
from .rows import MEMORY, MOSEC, OURS, ROWS, TRITON, Ratio

_INK = "#737d88"
_SERIES = {OURS: ("inferfleet", "#2f81f7"), MEMORY: ("with queues in memory", "#7fa6d6"), MOSEC: ("mosec", "#cc8033")}
_WIDTH, _LEFT, _RIGHT, _TOP = 820, 270, 50, 84
_BAR, _GAP = 14, 14


def _text(x, y, words, anchor="start", size=13, weight="normal"):
    style = f'text-anchor="{anchor}" font-size="{size}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def _line(x1, y1, x2, y2, opacity=1.0):
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{_INK}" stroke-width="1.5" opacity="{opacity}"/>'


def _box(x, y, width, colour):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{_BAR - 2}" rx="2" fill="{colour}"/>'


def _heading():
    yield _text(0, 16, "Requests a second, as a multiple of Triton's", size=16, weight="bold")
    yield _text(_WIDTH, 16, "medians and quartiles of alternating runs", "end")
    x = 0
    for label, colour in _SERIES.values():
        yield _box(x, 34, _BAR - 2, colour) + _text(x + 18, 45, label)
        x += 46 + 6.5 * len(label)


def draw(results):
    groups = {
        row.title: bars
        for name, row in ROWS.items()
        if (bars := {s: spread for s in _SERIES if (spread := quartiles(results.get(name, {}), Ratio(s, TRITON)))})
    }
    most = ceil(max([1, *[high for bars in groups.values() for _, _, high in bars.values()]]))
    scale = (_WIDTH - _LEFT - _RIGHT) / most
    height = _TOP + sum(len(bars) * _BAR + _GAP for bars in groups.values())
    parts = list(_heading())
    for tick in range(1, most + 1):
        x = _LEFT + tick * scale
        parts += [_line(x, _TOP - 8, x, height, 1 if tick == 1 else 0.2)]
        parts += [_text(x, _TOP - 14, TRITON if tick == 1 else f"{tick}×", "middle")]  # noqa: RUF001
    y = _TOP
    for title, bars in groups.items():
        parts.append(_text(_LEFT - 10, y + len(bars) * _BAR / 2 + 3, title, "end"))
        for side, (low, middle, high) in bars.items():
            parts += [_box(_LEFT, y, middle * scale, _SERIES[side][1])]
            parts += [_line(_LEFT + low * scale, y + 6, _LEFT + high * scale, y + 6)]
            # Triton's line would cross a figure that stands just before it.
            x = _LEFT + (1 if 0 < (1 - high) * scale < 36 else high) * scale + 5
            parts += [_text(x, y + 10.5, f"{middle:.2f}", size=12, weight="bold" if side == OURS else "normal")]
            y += _BAR
        y += _GAP
    frame = f'viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" font-family="Helvetica, Arial, sans-serif" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame}>', *parts, "</svg>\n"])
