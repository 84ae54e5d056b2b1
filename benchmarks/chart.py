"""The benchmark's ratios as a bar chart."""

import itertools
from html import escape
from typing import Any

_TITLES = {
    "one": "One rank, against Hugging Face",
    "dropout": "The same, with dropout",
    "dp": "2 DP ranks, against DDP",
    "zero3": "ZeRO-3, against FSDP2",
    "tp": "2 TP ranks, against torch's",
    "pp": "2 PP ranks, against torch's",
}
_LEFT = 290  # pixels
_WIDTH = 380
_ROW = 17


def chart(report: dict[str, Any]) -> str:
    """Return an SVG. A bar is the median speedup over the fastest peer, and the line on it is the range."""
    results = [result for result in report["results"] if result["case"] in _TITLES]
    ratios = [min(side["ratio"] for side in list(result["sides"].values())[1:]) for result in results]
    scale = _WIDTH / max([2, *(high for _, _, high in ratios)])
    y = 44
    title = f"Tokens per second over the fastest peer's, in {report['precision']} on {report['device']}"
    parts = [f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>']
    for case, rows in itertools.groupby(zip(results, ratios, strict=True), lambda row: row[0]["case"]):
        parts.append(f'<text x="10" y="{y + 11}">{escape(_TITLES[case])}</text>')
        for result, ratio in rows:
            middle, low, high = (_LEFT + x * scale for x in ratio)
            parts += [
                f'<text x="{_LEFT - 6}" y="{y + 11}" text-anchor="end" fill="#555">{result["shape"]}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{middle - _LEFT:.0f}" height="{_ROW - 3}" fill="#6aa3dc"/>',
                f'<path d="M{low:.0f} {y + 7}H{high:.0f}" stroke="#123"/>',
                f'<text x="{high + 6:.0f}" y="{y + 11}">{ratio[0]:.2f}x</text>',
            ]
            y += _ROW
        y += 8
    parts.append(f'<path d="M{_LEFT + scale:.0f} 36V{y}" stroke="#123" stroke-dasharray="3"/>')
    parts.append(f'<text x="{_LEFT + scale:.0f}" y="{y + 14}" text-anchor="middle">the peer</text>')
    size = f'width="{_LEFT + _WIDTH + 55}" height="{y + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
