"""`partita ops`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import partita
from partita_tools.analysis import model_operators
from partita_tools.cli import arguments
from partita_tools.io import console, hub


def list_operators(
    providers: arguments.Providers = None,
    model: Annotated[
        Path | None,
        typer.Option("--model", metavar="MODEL", parser=hub.resolve_model_path, help="Only this model's operators."),
    ] = None,
    as_json: arguments.AsJson = False,
) -> None:
    """List the operators that each provider supports. Needs no provider's hardware."""
    names = arguments.resolve_provider_names(providers) or partita.get_all_providers()
    rows = [row for name in names for row in partita.supported_ops(name)]
    if model:
        _print_model_support(model_operators.build_support_table(model, rows), as_json)
    elif as_json:
        console.print_json(list(map(asdict, rows)))
    else:
        console.print_table(["provider", "tier", "operator", "opsets", "dtypes", "limits"], map(_format_row, rows))


def _format_row(row: partita.OpSupport) -> list[object]:
    provider, operator = row.provider.removesuffix("ExecutionProvider"), _format_operator(row.domain, row.op_type)
    return [provider, row.tier, operator, model_operators.format_opsets(row), " ".join(row.dtypes), row.limits]


def _format_operator(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def _print_model_support(table: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        console.print_json(table)
        return
    rows, unsupported = [], []
    for entry in table:
        name, limits = _format_operator(entry["domain"], entry["op_type"]), entry["support"].values()
        rows.append([name, entry["opset"], entry["nodes"], *map(_format_cell, limits)])
        if set(limits) <= {None}:
            unsupported.append(name)
    console.print_table(["operator", "opset", "nodes", *(table[0]["support"] if table else ())], rows)
    if unsupported:
        console.print_line(f"None of these providers has: {', '.join(unsupported)}")


def _format_cell(limits: str | None) -> str:
    return "-" if limits is None else "limited" if limits else "yes"
