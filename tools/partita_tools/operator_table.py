"""Write the documentation's table of operators: `python -m partita_tools.operator_table`."""

from collections import defaultdict
from collections.abc import Iterable

import partita
from partita.provider import OpSupport
from partita_tools.analysis.model_operators import format_opsets
from partita_tools.analysis.placement import format_tier

_INTRODUCTION = """\
# Operators

This page is generated from the providers' registries. To bring it up to date, run
`python -m partita_tools.operator_table > docs/operators.md`.

Each cell gives the opsets that a provider's tier supports. An *expanded* operator is decomposed into simpler ones when
the model is loaded, and those run on whichever provider supports them. The domain `partita` holds internal operators
that have no standard equivalent. `partita ops` also lists dtypes.
"""


def _format_cell(row: OpSupport) -> str:
    opsets = format_opsets(row)
    return f"{opsets} ({row.limits})" if row.limits else opsets


def _format_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def render_page(rows: Iterable[OpSupport]) -> str:
    """Render a table for each domain, with a row for each operator and a column for each tier."""
    domains: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    columns: dict[str, None] = {}
    for row in rows:
        column = format_tier(row.provider, row.tier)
        columns[column] = None
        domains[row.domain or "ai.onnx"][row.op_type][column] = _format_cell(row)
    lines = [_INTRODUCTION]
    for domain, operators in sorted(domains.items()):
        lines += [f"## {domain}", "", _format_row(["Operator", *columns])]
        lines.append(_format_row(["---"] * (len(columns) + 1)))
        for op_type, cells in sorted(operators.items()):
            lines.append(_format_row([op_type, *(cells.get(column, "") for column in columns)]))
        lines.append("")
    return "\n".join(lines)


def render_current_page() -> str:
    return render_page(row for name in partita.get_all_providers() for row in partita.supported_ops(name))


if __name__ == "__main__":
    print(render_current_page(), end="")
