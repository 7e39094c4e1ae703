"""`partita providers`."""

import partita
from partita_tools.cli import arguments
from partita_tools.io import console


def list_providers(as_json: arguments.AsJson = False) -> None:
    """List the installed providers in default order, and why any cannot run here."""
    status = partita.provider_status().items()
    if as_json:
        console.print_json([{"name": name, "available": reason is None, "reason": reason} for name, reason in status])
    else:
        rows = ([name, "yes" if reason is None else "no", reason] for name, reason in status)
        console.print_table(["provider", "available", "why not"], rows)
