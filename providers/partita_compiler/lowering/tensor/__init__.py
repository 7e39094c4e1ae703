"""Lowerings of operators that rearrange, select or convert elements."""
