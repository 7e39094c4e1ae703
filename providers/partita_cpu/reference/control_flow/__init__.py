"""Operators with subgraphs, and operators on sequences and optionals."""
