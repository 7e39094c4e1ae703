"""Decide comparisons of symbolic sizes from the example inputs, and record each decision as a guard."""

from typing import Any

from partita.ir import dims
from partita.ir.dims import Dim, Expr, Quotient, Symbol
from partita.utils.signals import reraise_signal_exception

_TYPICAL_SIZE = 16
_DETERMINISTIC_SIZE = 64  # The estimate of every symbol, where results must not depend on hints.


class Guards:
    """The `ShapeEnvironment` of one specialization.

    It is traced from example input sizes: the inputs' dimensions, and the integer elements of shape inputs. The
    specialization is valid for any other input sizes that pass the guards.
    """

    def __init__(self, is_deterministic: bool = False) -> None:
        self._is_deterministic = is_deterministic
        self._input_dims: list[Dim] = []
        self._hints: dict[Symbol, int] = {}
        self._symbol_indices: dict[Symbol, int] = {}
        self._replacements: dict[Symbol, Dim] = {}
        self._resolved: dict[Dim, Dim] = {}
        self._conditions: dict[tuple[Dim, str], None] = {}
        self._estimates: dict[Dim, int] = {}
        self.is_solving = True  # Whether an equality may still eliminate a symbol.

    def add_input_size(self, value: int, low: int | None, is_fixed: bool = False) -> Dim:
        dim: Dim = value
        if not is_fixed:
            symbol = Symbol(f"s{len(self._input_dims)}", low=low, shape_env=self)
            self._hints[symbol], self._symbol_indices[symbol] = value, len(self._input_dims)
            dim = symbol.dim
        self._input_dims.append(dim)
        return dim

    @property
    def has_symbols(self) -> bool:
        return bool(self._hints)

    @property
    def elimination_count(self) -> int:
        """The results of `resolve_dim` change only when this does."""
        return len(self._replacements)

    def finish_solving(self) -> None:
        """Keep only the symbol replacements. Tracing again, over fewer symbols, records the remaining guards."""
        self.is_solving = False
        self._conditions.clear()

    def resolve_dim(self, dim: Dim) -> Dim:
        """Return `dim` with the eliminated symbols replaced."""
        if not isinstance(dim, Expr):
            return dim
        if dim not in self._resolved:
            self._resolved[dim] = dims.substitute_symbols(dim, self._replacements)
        return self._resolved[dim]

    def get_hint(self, dim: Dim) -> int:
        value = dims.substitute_symbols(dim, self._hints)
        assert isinstance(value, int)
        return value

    def estimate_size(self, dim: Dim) -> int:
        """Return a typical value of `dim` without adding a guard, for choices that affect only speed and rounding."""
        if dim not in self._estimates:
            symbols = dims.get_symbols(dim)
            estimates = {symbol: max(self._hints.get(symbol, 0), _TYPICAL_SIZE) for symbol in symbols}
            if self._is_deterministic:
                estimates = dict.fromkeys(symbols, _DETERMINISTIC_SIZE)
            try:
                self._estimates[dim] = int(dims.substitute_symbols(dim, estimates))
            except ZeroDivisionError as error:
                reraise_signal_exception(error)
                self._estimates[dim] = _TYPICAL_SIZE
        return self._estimates[dim]

    def is_nonnegative(self, dim: Expr) -> bool:
        result = self.get_hint(dim) >= 0
        self._conditions[dim if result else -dim - 1, ">="] = None
        return result

    def is_zero(self, dim: Expr) -> bool:
        result = self.get_hint(dim) == 0
        self._conditions[dim, "==" if result else "!="] = None
        if result and self.is_solving:
            self._eliminate_symbol(self.resolve_dim(dim))
        return result

    def specialize(self, dim: Expr) -> int:
        value = self.get_hint(dim)
        dims.guard_equal(dim, value)
        return value

    def _eliminate_symbol(self, zero: Dim) -> None:
        candidates = []
        for symbol in dims.get_symbols(zero):
            coefficient = dims.get_coefficient(zero, symbol)
            if not isinstance(coefficient, int) or not coefficient:
                continue
            rest = symbol.dim * coefficient - zero
            if all(value % coefficient == 0 for value in dims.get_terms(rest).values()):
                value = rest // coefficient
                # Prefer total = a + b to a = total - b, which has no lower bound.
                candidates.append((dims.proves_nonnegative(value), symbol.creation_index, symbol, value))
        if candidates:
            *_, symbol, value = max(candidates, key=lambda candidate: candidate[:2])
            self._replacements = {s: dims.substitute_symbols(v, {symbol: value}) for s, v in self._replacements.items()}
            self._replacements[symbol] = value
            self._resolved.clear()

    def format_guards(self) -> tuple[str, ...]:
        """Return every assumption as a Python comparison over the input sizes `s0`, `s1`, ..."""
        guards = [f"s{i} >= {symbol.low}" for symbol, i in self._symbol_indices.items() if symbol.low is not None]
        for index, dim in enumerate(self._input_dims):
            if (text := self.format_dim(self.resolve_dim(dim))) != f"s{index}":
                guards.append(f"s{index} == {text}")
        return (*guards, *(f"{self.format_dim(dim)} {relation} 0" for dim, relation in self._conditions))

    def format_dim(self, dim: Dim) -> str:
        """Return `dim` as a Python expression over the input sizes. No text from the model appears in it."""

        def format_atom(atom: Any) -> str:
            if isinstance(atom, Quotient):
                return f"(({self.format_dim(atom.numerator)}) // ({self.format_dim(atom.denominator)}))"
            return f"s{self._symbol_indices[atom]}"

        return " + ".join(
            " * ".join([str(int(value))] * (value != 1 or not term) + list(map(format_atom, term)))
            for term, value in dims.get_terms(dim).items()
        )
