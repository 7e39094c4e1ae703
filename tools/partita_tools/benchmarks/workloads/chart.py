"""Speed-ups as an SVG bar chart, on a logarithmic axis."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

_LEFT_MARGIN, _DOUBLING_WIDTH, _ROW_HEIGHT = 150, 90, 24  # Pixels.


def render_chart(records: Sequence[dict[str, Any]]) -> str:
    def get_x_coordinate(ratio: float) -> float:
        return round(_LEFT_MARGIN + _DOUBLING_WIDTH * math.log2(max(ratio, 0.5)), 1)

    ratios = [record["onnxruntime"]["ratio"] for record in records]
    doublings, bottom = math.ceil(math.log2(max(*ratios, 2))), _ROW_HEIGHT * (len(records) + 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{get_x_coordinate(2**doublings) + 30}"'
        f' height="{bottom + 30}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT_MARGIN}" y="15">Speed-up over onnxruntime</text>',
    ]
    for tick in (2**power for power in range(doublings + 1)):
        parts.append(f'<path d="M{get_x_coordinate(tick)} {_ROW_HEIGHT}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{get_x_coordinate(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}x</text>')
    for row, (record, ratio) in enumerate(zip(records, ratios, strict=True), 1):
        y, name = _ROW_HEIGHT * row, escape(record["workload"])
        parts += (
            f'<text x="{_LEFT_MARGIN - 24}" y="{y + 16}" text-anchor="end">{name}</text>',
            f'<path d="M{_LEFT_MARGIN} {y + 12}H{get_x_coordinate(ratio)}" stroke="#5b9bd5" stroke-width="14"/>',
        )
    return "\n".join([*parts, "</svg>\n"])
