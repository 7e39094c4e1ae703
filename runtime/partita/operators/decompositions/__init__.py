"""Operators defined once in terms of standard operators, so that every provider supports them."""

from partita.operators.decompositions.builder import DECOMPOSITIONS, Builder
from partita.utils.packages import import_submodules

import_submodules(__name__)

__all__ = ["DECOMPOSITIONS", "Builder"]
