"""The HTML report that `partita explain --html` writes."""
