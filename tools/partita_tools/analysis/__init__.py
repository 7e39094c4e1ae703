"""Analyses behind the commands: placement, operator support, and the comparison of runs."""
