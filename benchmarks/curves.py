"""Line charts side by side, as an SVG."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

_COLORS = ("#c8553d", "#2a6fb0", "#3c8d5a")
_WIDTH = 330  # of a panel's axes, in pixels
_HEIGHT = 240
_MARGIN = 55


class Curve(NamedTuple):
    label: str  # curves of one label have one color
    points: Sequence[tuple[float, float]]


def plot(panels: Mapping[str, Sequence[Curve]], y_label: str, *, level: float) -> str:
    """`panels` has the curves for each x label. A dashed line marks `level`."""
    labels = dict.fromkeys(curve.label for curves in panels.values() for curve in curves)
    colors = dict(zip(labels, _COLORS, strict=False))
    parts = [f'<text x="{_MARGIN}" y="18">{escape(y_label)}</text>']
    for number, (label, color) in enumerate(colors.items()):
        parts.append(f'<text x="{_MARGIN + 150 * (number + 1)}" y="18" fill="{color}">{escape(label)}</text>')
    for number, (x_label, curves) in enumerate(panels.items()):
        parts.append(f'<g transform="translate({_MARGIN + number * (_WIDTH + _MARGIN)} 30)">')
        parts += [*_panel(curves, x_label, colors, level), "</g>"]
    size = f'width="{len(panels) * (_WIDTH + _MARGIN) + 20}" height="{_HEIGHT + 75}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _panel(curves: Sequence[Curve], x_label: str, colors: Mapping[str, str], level: float) -> Iterator[str]:
    xs, ys = zip(*(point for curve in curves for point in curve.points), strict=True)

    def left(x: float) -> float:
        return float(np.interp(x, (0, max(xs)), (0, _WIDTH - 8)))

    def top(y: float) -> float:
        return float(np.interp(y, (min(ys), max(ys)), (_HEIGHT - 8, 8)))

    yield f'<path d="M0 0V{_HEIGHT}H{_WIDTH}" fill="none" stroke="#555"/>'
    yield f'<path d="M0 {top(level):.0f}H{_WIDTH}" stroke="#555" stroke-dasharray="3"/>'
    for x in np.linspace(0, max(xs), 5):
        yield f'<text x="{left(x):.0f}" y="{_HEIGHT + 16}" text-anchor="middle">{x:.3g}</text>'
    for y in np.linspace(min(ys), max(ys), 5):
        yield f'<text x="-6" y="{top(y) + 4:.0f}" text-anchor="end">{y:.2f}</text>'
    yield f'<text x="{_WIDTH / 2:.0f}" y="{_HEIGHT + 36}" text-anchor="middle">{escape(x_label)}</text>'
    for label, points in curves:
        path = " ".join(f"{left(x):.0f},{top(y):.0f}" for x, y in points)
        last_x, last_y = points[-1]
        yield f'<polyline points="{path}" fill="none" stroke="{colors[label]}" stroke-width="1.5"/>'
        yield f'<circle cx="{left(last_x):.0f}" cy="{top(last_y):.0f}" r="3" fill="{colors[label]}"/>'
