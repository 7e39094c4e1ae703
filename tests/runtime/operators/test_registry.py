"""Operator traits are typed, so that a misspelled one is an error."""

import dataclasses

import pytest

from partita.operators.decompositions import DECOMPOSITIONS
from partita.operators.inference import SHAPE_RULES
from partita_compiler.lowering import LOWERINGS
from partita_cpu.reference import KERNELS

pytestmark = pytest.mark.parametrize("table", [DECOMPOSITIONS, SHAPE_RULES, LOWERINGS, KERNELS])


def test_registering_an_unknown_trait_raises(table):
    with pytest.raises(TypeError, match="limts"):
        table.register("Misspelled", limts="none")


def test_traits_are_immutable(table):
    traits = next(iter(table))[0].traits
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(traits, dataclasses.fields(traits)[0].name, None)
