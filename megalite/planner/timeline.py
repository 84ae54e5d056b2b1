"""A simulated step as an SVG: a row for each pipeline rank, and a box for each pass."""

import math
from collections.abc import Iterator
from xml.sax.saxutils import escape

from megalite.core.pipeline.schedules import B, F, W
from megalite.planner.predictor import Prediction
from megalite.planner.report import describe_layout
from megalite.planner.timing import simulate_passes

_KINDS = {
    F: ("forward", "#2b6cb0", "#a3c9f0"),
    B: ("backward", "#c05621", "#f8c79a"),
    W: ("weight gradients", "#276749", "#a8dfb9"),
}
_LEFT, _TOP, _ROW, _WIDTHS = 64, 92, 24, (1000, 3000)
_PASSES_IN_A_ROW = 160  # beyond that, boxes are too thin to tell apart


def draw_timeline(prediction: Prediction) -> str:
    config, shape = prediction.config, prediction.config.pipeline_shape
    groups = max(2, _PASSES_IN_A_ROW // (3 * shape.chunks * shape.ranks))  # two show the steady state
    count = min(config.microbatches, shape.ranks * groups)
    schedule, spans = simulate_passes(config, prediction.rank_times, prediction.latency, count)
    end, bottom = max(span.end for span in spans.values()), _TOP + _ROW * shape.ranks
    forward = max(spans[action].end - spans[action].start for action in spans if action.type is F)
    width = round(min(max(16 * end / forward, _WIDTHS[0]), _WIDTHS[1]))
    scale = width / end

    drawn = f"{count} of its {config.microbatches}" if count < config.microbatches else f"its {count}"
    note = (
        f"A simulated step takes {prediction.time.seconds:.4g} s. Drawn with {drawn} microbatches, without the update."
    )
    parts = [
        _text(_LEFT, 22, describe_layout(config), 'font-size="14" font-weight="bold"'),
        _text(_LEFT, 42, note + " Dark and light are a rank's stages in turn." * (shape.chunks > 1)),
        f'<rect x="{_LEFT}" y="{_TOP}" width="{width}" height="{bottom - _TOP}" fill="#e8e8e8"/>',
        *_legend([_KINDS[way][:2] for way in _KINDS if any(x.type is way for x in schedule[0])]),
        *_axis(end, scale, bottom),
    ]
    for rank, actions in enumerate(schedule):
        y, stages = _TOP + _ROW * rank, sorted({action.stage for action in actions})
        parts.append(_text(_LEFT - 6, y + 16, f"rank {rank}", 'text-anchor="end"'))
        for action in actions:
            (name, *fills), light = _KINDS[action.type], stages.index(action.stage) % 2
            x, length = _LEFT + spans[action].start * scale, (spans[action].end - spans[action].start) * scale
            parts.append(
                f'<rect x="{x:.1f}" y="{y + 1}" width="{length:.1f}" height="{_ROW - 2}" fill="{fills[light]}" '
                f'stroke="white" stroke-width="0.5"><title>{name}, stage {action.stage}, '
                f"microbatch {action.microbatch}</title></rect>"
            )
            if length >= 1 + 6 * len(label := str(action.microbatch)):
                style = f'font-size="10" text-anchor="middle" fill="{"black" if light else "white"}"'
                parts.append(_text(x + length / 2, y + 16, label, style))
    size = f'width="{_LEFT + width + 30}" height="{bottom + 34}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _legend(kinds: list[tuple[str, str]]) -> Iterator[str]:
    for place, (name, fill) in enumerate([*kinds, ("idle", "#e8e8e8")]):
        yield f'<rect x="{_LEFT + 140 * place}" y="60" width="16" height="16" fill="{fill}"/>'
        yield _text(_LEFT + 140 * place + 22, 73, name)


def _axis(end: float, scale: float, y: int) -> Iterator[str]:
    decade = 10.0 ** math.floor(math.log10(end / 10))
    step = next(decade * factor for factor in (1, 2, 5, 10) if end / (decade * factor) <= 12)
    for tick in range(int(end / step) + 1):
        x = _LEFT + tick * step * scale
        yield f'<line x1="{x:.1f}" y1="{y}" x2="{x:.1f}" y2="{y + 6}" stroke="black"/>'
        yield _text(x, y + 20, f"{tick * step:.4g} s", 'text-anchor="middle"')


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'
