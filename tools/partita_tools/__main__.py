"""`python -m partita_tools` is the `partita` command."""

from partita_tools.cli import main

raise SystemExit(main())
