"""Assemble the report as a single file that needs no network."""

import base64
import hashlib
import html
import json
from importlib import metadata, resources
from pathlib import Path
from string import Template

from partita import PartitaError
from partita.planning.plan import Plan
from partita_tools.html_report.hierarchy import build_hierarchy
from partita_tools.io.console import escape_text


def render_report(plan: Plan, title: str) -> str:
    template, style, *scripts = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("report.html", "report.css", "graph.js", "panel.js")
    )
    script = "\n".join([_read_layout_library(), *scripts])
    return Template(template).substitute(
        title=html.escape(escape_text(title)),
        # The content security policy allows only this script, whatever a model's names contain.
        policy=f"default-src 'none'; script-src {_compute_csp_hash(script)}; style-src {_compute_csp_hash(style)}",
        style=style,
        data=json.dumps(build_hierarchy(plan), separators=(",", ":")).replace("<", r"\u003c"),
        script=script,
    )


def _read_layout_library() -> str:
    """Read dagre's unminified source, which includes its licence notice."""
    try:
        file = metadata.distribution("XStatic-Dagre").locate_file("xstatic/pkg/dagre/data/dagre.js")
    except metadata.PackageNotFoundError:
        raise PartitaError("the HTML report needs dagre; run `pip install XStatic-Dagre`") from None
    return Path(str(file)).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
