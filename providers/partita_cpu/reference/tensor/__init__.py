"""Operators that cast, rearrange, index or select elements."""
