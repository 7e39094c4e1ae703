"""`partita explain`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from partita import NodePlacement
from partita.api.offline_planning import create_offline_plan
from partita.loading.model import load_model
from partita_tools.analysis import placement
from partita_tools.cli import arguments
from partita_tools.html_report.document import render_report
from partita_tools.io import console, inputs


def explain_model(
    model: arguments.Model,
    providers: arguments.Providers = None,
    dims: arguments.Dims = None,
    custom_ops: arguments.CustomOps = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the graph in this .html file.")] = None,
    as_json: arguments.AsJson = False,
) -> None:
    """Show the regions, and the reason for each node's placement. Needs no provider's hardware."""
    if html:
        arguments.validate_output_path(html, "--html", ".html", [model])
    declared = load_model(model).inputs if dims else []
    sizes = arguments.parse_dim_sizes(dims, declared)
    shapes = {arg.name: inputs.resolve_shape(arg, sizes) for arg in declared if sizes.keys() & set(arg.shape)}
    options = arguments.create_session_options(custom_ops)
    with console.show_activity("Planning"):
        plan = create_offline_plan(model, arguments.resolve_provider_names(providers), shapes, options)
    if html:
        html.write_text(render_report(plan, model.name), encoding="utf-8")
        console.print_note(f"Saved to {html}")
    records = plan.get_placements()
    regions = placement.list_regions(records)
    if as_json:
        console.print_json({"regions": regions, "nodes": list(map(asdict, records))})
        return
    if not html:
        console.print_table(["node", "operator", "region", "where", "refused by"], map(_format_node, records))
        console.print_line("")
        console.print_table(["region", "provider", "nodes", "operators"], map(_format_region, regions))
    console.print_line(placement.format_summary(records))


def _format_node(record: NodePlacement) -> list[object]:
    refusals = "; ".join(f"{provider}: {reason}" for provider, reason in record.refusals.items())
    return [record.node, record.op_type, record.region, placement.format_location(record), refusals]


def _format_region(region: dict[str, Any]) -> list[object]:
    operators = ", ".join(f"{count} {name}" for name, count in region["operators"].items())
    return [region["region"], region["provider"], region["nodes"], operators]
