"""Symbolic integers: polynomials over symbols and floor quotients.

A `Dim` is an `int` or an `Expr`, and arithmetic mixes the two, so the same code handles concrete and symbolic shapes.
`==` compares structure. `<`, `>`, `int()` and `guard_equal` compare values: they use bounds where possible, and
otherwise query the symbols' `ShapeEnvironment`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Protocol, TypeAlias

from partita.utils.interning import InternTable

_atom_counter = itertools.count()
_get_creation_index = operator.attrgetter("creation_index")
_NO_SYMBOLS: frozenset[Symbol] = frozenset()
# Limits of a size expression, which bound the time and the recursion depth of passes over it.
_MAX_ATOM_COUNT, _MAX_HEIGHT = 1024, 24
_MAX_DENOMINATOR = 1 << 24  # Nested quotients multiply their denominators, and kernels use fixed-width integers.


class Undecided(Exception):
    """The result depends on sizes that are not known yet."""


class ShapeEnvironment(Protocol):
    """Evaluates, from the current input sizes, the comparisons that bounds do not decide."""

    def is_nonnegative(self, dim: Expr) -> bool: ...
    def is_zero(self, dim: Expr) -> bool: ...
    def specialize(self, dim: Expr) -> int: ...
    def estimate_size(self, dim: Dim) -> int: ...


class Atom:
    """A factor of a polynomial's term."""

    low: int | None  # The lower bound, if known.
    symbols: frozenset[Symbol]
    division_nesting = 0
    atom_count = 1  # Atoms in the expression tree, including this one.
    height = 0  # Height of the expression tree.

    def __init__(self) -> None:
        self.creation_index = next(_atom_counter)
        self.dim = Expr({(self,): 1})

    @property
    def high(self) -> Dim | None:
        """The upper bound of an atom that depends on a loop index."""
        raise NotImplementedError

    def substitute_symbols(self, values: Substitution) -> Dim:
        raise NotImplementedError


class Symbol(Atom):
    """An unknown size or, if `extent` is set, a loop index in [0, extent)."""

    def __init__(
        self,
        name: str = "?",
        *,
        low: int | None = 0,
        extent: Dim | None = None,
        shape_env: ShapeEnvironment | None = None,
    ) -> None:
        super().__init__()
        self.name, self.low, self.extent, self.shape_env = name, low, extent, shape_env
        self.symbols = frozenset((self,))

    @property
    def high(self) -> Dim | None:
        return None if self.extent is None else self.extent - 1

    def substitute_symbols(self, values: Substitution) -> Dim:
        return values.get(self, self.dim)

    def __repr__(self) -> str:
        return self.name


class Quotient(Atom):
    """A floor division that does not simplify. Equal quotients are interned."""

    _interned = InternTable()

    def __init__(self, numerator: Dim, denominator: Dim) -> None:
        super().__init__()
        self.numerator, self.denominator = numerator, denominator
        self.symbols = get_symbols(numerator) | get_symbols(denominator)
        operand_atoms = [*_list_atoms(numerator), *_list_atoms(denominator)]
        self.atom_count = 1 + sum(atom.atom_count for atom in operand_atoms)
        self.height = 1 + max((atom.height for atom in operand_atoms), default=0)
        if _has_index(numerator):
            self.division_nesting = 1 + get_division_nesting(numerator)
        lower_bound = get_lower_bound(numerator)
        self.low = None
        self._high: Dim | None = None
        if lower_bound is not None and lower_bound >= 0 and proves_nonnegative(denominator):
            self.low = lower_bound // denominator if isinstance(denominator, int) else 0
            if _has_index(numerator) and not _has_index(denominator):
                negated_bound = _eliminate_indices(-numerator)
                if negated_bound is not None and negated_bound != -numerator:  # Avoid a circular bound.
                    self._high = -negated_bound // denominator

    @property
    def high(self) -> Dim | None:
        return self._high

    @classmethod
    def from_operands(cls, numerator: Dim, denominator: Dim) -> Expr:
        return cls._interned.get_or_create((numerator, denominator), cls, numerator, denominator).dim

    def substitute_symbols(self, values: Substitution) -> Dim:
        if self.symbols.isdisjoint(values):
            return self.dim
        return substitute_symbols(self.numerator, values) // substitute_symbols(self.denominator, values)

    def __repr__(self) -> str:
        return f"(({self.numerator})//({self.denominator}))"


class Expr:
    """A polynomial with integer coefficients that is not a plain integer."""

    __slots__ = ("_hash", "_symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._symbols: frozenset[Symbol] | None = None

    @property
    def symbols(self) -> frozenset[Symbol]:
        if self._symbols is None:
            self._symbols = unite_symbols([atom.symbols for term in self.terms for atom in term])
        return self._symbols

    def sort_terms(self) -> list[tuple[Monomial, int]]:
        terms = list(self.terms.items())
        return terms if len(terms) == 1 else sorted(terms, key=lambda term: _get_sort_key(term[0]))

    def __add__(self, other: Dim) -> Dim:
        return self._add_scaled(other, 1)

    def _add_scaled(self, other: Dim, factor: int) -> Dim:
        if type(other) is int and not other:
            return self
        terms = self.terms.copy()
        _accumulate_terms(terms, other, factor)
        return from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            if (factor := int(other)) in (0, 1):
                return factor and self
            return Expr({key: value * factor for key, value in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=_get_creation_index))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self._add_scaled(other, -1)

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other if isinstance(other, Expr) else int(other))

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_divide(int(other), self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __ge__(self, other: Dim) -> bool:
        return _is_nonnegative(self - other)

    def __le__(self, other: Dim) -> bool:
        return _is_nonnegative(other - self)

    def __gt__(self, other: Dim) -> bool:
        return not self <= other

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return not guard_equal(self, 0)

    def __int__(self) -> int:
        return _get_shape_env(self).specialize(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        def format_term(monomial: Monomial, coefficient: int) -> str:
            factors = [coefficient] if coefficient != 1 or not monomial else []
            return "*".join(map(str, [*factors, *monomial]))

        return "+".join(format_term(*item) for item in reversed(self.sort_terms())).replace("+-", "-")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Atom, ...]
Substitution: TypeAlias = Mapping[Symbol, Dim]


def get_terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def from_terms(terms: dict[Monomial, int]) -> Dim:
    """Build a `Dim`, which may take ownership of `terms`."""
    if 0 in terms.values():
        terms = {monomial: value for monomial, value in terms.items() if value}
    return Expr(terms) if any(terms) else terms.get((), 0)


def _accumulate_terms(terms: dict[Monomial, int], dim: Dim, factor: int) -> None:
    if isinstance(dim, Expr):
        for monomial, coefficient in dim.terms.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient * factor
    else:
        terms[()] = terms.get((), 0) + int(dim) * factor


def unite_symbols(sets: Iterable[frozenset[Symbol]]) -> frozenset[Symbol]:
    """Return the union, reusing a set that contains the others to reduce garbage collection work."""
    union = _NO_SYMBOLS
    for symbols in sets:
        if not symbols <= union:
            union = symbols if union <= symbols else union | symbols
    return union


def get_symbols(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expr) else _NO_SYMBOLS


def get_division_nesting(dim: Dim) -> int:
    """Return the maximum nesting level of divisions of loop indices."""
    nesting = 0
    for term in dim.terms if isinstance(dim, Expr) else ():
        for atom in term:
            nesting = max(nesting, atom.division_nesting)
    return nesting


def make_unknown() -> Expr:
    """Create an unconstrained nonnegative size."""
    return Symbol().dim


def _list_atoms(dim: Dim) -> list[Atom]:
    return [atom for term in dim.terms for atom in term] if isinstance(dim, Expr) else []


def _is_within_limits(atom: Atom) -> bool:
    match atom:
        case Quotient(denominator=int(denominator), low=int()) if denominator > _MAX_DENOMINATOR:
            return False
    return atom.height <= _MAX_HEIGHT


def limit_expression_size(dim: Dim) -> Dim:
    """Return `dim` if its expression is within the limits, and otherwise its specialized value or a new symbol."""
    if not isinstance(dim, Expr):
        return dim
    atoms = _list_atoms(dim)
    atom_count = sum(atom.atom_count for atom in atoms)
    if atom_count <= _MAX_ATOM_COUNT and all(map(_is_within_limits, atoms)):
        return dim
    try:
        return int(dim)
    except Undecided:
        return Symbol(low=0 if proves_nonnegative(dim) else None).dim


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_divide(numerator: Dim, denominator: Dim) -> Dim:
    return (numerator + denominator - 1) // denominator


def substitute_symbols(dim: Dim, values: Substitution) -> Dim:
    if not isinstance(dim, Expr) or dim.symbols.isdisjoint(values):
        return dim
    terms: dict[Monomial, int] = {}
    for monomial, coefficient in dim.terms.items():
        term: Dim = 1
        for atom in monomial:
            value = atom.substitute_symbols(values)
            term = value if type(term) is int and term == 1 else term * value
        if coefficient == 1 and len(dim.terms) == 1 and isinstance(term, Expr):
            return term
        _accumulate_terms(terms, term, coefficient)
    return from_terms(terms)


def get_coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """Return the coefficient of `symbol` in `dim`, or None if `dim` is not linear in `symbol`."""
    terms: dict[Monomial, int] = {}
    for monomial, value in get_terms(dim).items():
        dependent_atoms = [atom for atom in monomial if symbol in atom.symbols]
        if dependent_atoms == [symbol]:
            terms[tuple(atom for atom in monomial if atom is not symbol)] = value
        elif dependent_atoms:
            return None
    return from_terms(terms)


def guard_equal(left: Dim, right: Dim) -> bool:
    """Return whether two dims have the same value. The shape environment may record a guard for the result."""
    if left == right:
        return True
    difference = left - right
    if not isinstance(difference, Expr):
        return difference == 0
    if proves_nonnegative(difference - 1) or proves_nonnegative(-difference - 1):
        return False
    return _get_shape_env(difference).is_zero(difference)


def may_equal(left: Dim, right: Dim) -> bool:
    """Compare as `guard_equal`, but return True if undecided, so that validation passes while sizes are unknown."""
    try:
        return guard_equal(left, right)
    except Undecided:
        return True


def proves_nonnegative(dim: Dim) -> bool:
    lower_bound = get_lower_bound(dim)
    return lower_bound is not None and lower_bound >= 0


def get_lower_bound(dim: Dim) -> int | None:
    """Return a lower bound of `dim`, or None if none is cheap to derive."""
    if not isinstance(dim, Expr):
        return dim
    # Most dims are sums of products of nonnegative atoms, and are minimal where each atom is minimal.
    lower_bound = 0
    for monomial, coefficient in dim.terms.items():
        term = coefficient
        for atom in monomial:
            if coefficient < 0 or atom.low is None or atom.low < 0:
                return _compute_bound_with_cancellation(dim)
            term *= atom.low
        lower_bound += term
    return lower_bound


def _compute_bound_with_cancellation(dim: Expr) -> int | None:
    sizes_only = _eliminate_indices(dim) if _has_index(dim) else dim
    if not isinstance(sizes_only, Expr):
        return sizes_only
    degree = max(map(len, sizes_only.terms))
    if any(value < 0 and len(term) == degree for term, value in sizes_only.terms.items()):
        return None  # A negative term of the highest degree is unbounded below.
    # Shifted by its lower bound, each atom is nonnegative, so the signs of the coefficients determine the bound.
    shifted: Dim = 0
    for monomial, coefficient in sizes_only.terms.items():
        term: Dim = coefficient
        for atom in monomial:
            if atom.low is None:
                return None
            term = (atom.dim + atom.low) * term
        shifted = shifted + term
    terms = get_terms(shifted)
    return None if any(v < 0 for key, v in terms.items() if key) else terms.get((), 0)


def _has_index(dim: Dim) -> bool:
    return any(symbol.extent is not None for symbol in get_symbols(dim))


def _eliminate_indices(dim: Dim) -> Dim | None:
    """Return a lower bound of `dim`, replacing each loop index with the bound that minimizes its term."""
    result: Dim = 0
    for monomial, coefficient in get_terms(dim).items():
        term: Dim = coefficient
        # A size of unknown sign may still cancel, but leaves the minimizing bound of an index undetermined.
        if any(a.low is None for a in monomial) and any(a.high is not None for a in monomial):
            return None
        for atom in monomial:
            lower_bound, high = atom.low or 0, atom.high
            term = term * (atom.dim if high is None else lower_bound if coefficient > 0 else high)
        result = result + term
    return result


def _get_shape_env(dim: Expr) -> ShapeEnvironment:
    environments = {symbol.shape_env for symbol in dim.symbols}
    if len(environments) != 1 or (shape_env := environments.pop()) is None:
        raise Undecided(dim)
    return shape_env


def _is_nonnegative(dim: Dim) -> bool:
    if not isinstance(dim, Expr):
        return dim >= 0
    if proves_nonnegative(dim):
        return True
    return not proves_nonnegative(-dim - 1) and _get_shape_env(dim).is_nonnegative(dim)


def _get_sort_key(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [atom.creation_index for atom in monomial]


def _divide_polynomial(numerator: Dim, denominator: Dim) -> tuple[Dim, Dim]:
    """Return (quotient, remainder), where no term of the remainder is divisible by the leading term."""
    if isinstance(denominator, int):
        terms = get_terms(numerator).items()
        quotient_terms = {key: value // denominator for key, value in terms if not value % denominator}
        return from_terms(quotient_terms), from_terms({k: v for k, v in terms if v % denominator})
    leading_monomial, leading_coefficient = max(denominator.terms.items(), key=lambda term: _get_sort_key(term[0]))
    quotient: Dim = 0
    while True:
        partial_terms: dict[Monomial, int] = {}
        for monomial, value in get_terms(numerator).items():
            if value % leading_coefficient == 0 and all(
                monomial.count(a) >= leading_monomial.count(a) for a in leading_monomial
            ):
                rest = list(monomial)
                for atom in leading_monomial:
                    rest.remove(atom)
                partial_terms[tuple(rest)] = value // leading_coefficient
        partial_quotient = from_terms(partial_terms)
        if partial_quotient == 0:
            return quotient, numerator
        quotient, numerator = quotient + partial_quotient, numerator - partial_quotient * denominator


def _is_in_range(dim: Dim, limit: Dim) -> bool:
    return proves_nonnegative(dim) and proves_nonnegative(limit - 1 - dim)


def _floor_divide(numerator: Dim, denominator: Dim) -> Dim:
    if denominator == 1:
        return numerator
    if isinstance(denominator, int) and denominator < 0:
        return -numerator // -denominator
    quotient, remainder = _divide_polynomial(numerator, denominator)
    if isinstance(denominator, int):
        carry = get_terms(remainder).get((), 0) // denominator
        quotient, remainder = quotient + carry, remainder - carry * denominator
    if remainder == 0 or _is_in_range(remainder, denominator):
        return quotient
    if not proves_nonnegative(denominator):
        return quotient + Quotient.from_operands(remainder, denominator)

    # (g*a + r) // (g*b) is a // b where 0 <= r < g.
    common_factor = math.gcd(*get_terms(denominator).values())
    for factor in sorted({math.gcd(v, common_factor) for v in get_terms(remainder).values()} - {1})[::-1]:
        outer, inner = _divide_polynomial(remainder, factor)
        if _is_in_range(inner, factor):
            return quotient + outer // (denominator // factor)

    # (a // b + c) // d is (a + b*c) // (b*d).
    symbolic_terms = [(key, value) for key, value in get_terms(remainder).items() if key]
    match symbolic_terms:
        case [((Quotient() as atom,), 1)]:
            offset = (remainder - atom.dim) * atom.denominator
            return quotient + (atom.numerator + offset) // (atom.denominator * denominator)
    return quotient + Quotient.from_operands(remainder, denominator)
