"""The com.microsoft operator Tokenizer."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.utils.locks import defer_fork
from partita_cpu.reference.registry import prepare_once, register_kernel
from partita_cpu.reference.text.strings import pad_rows
from partita_cpu.reference.validation import check_at_least

# For these patterns `re` agrees with RE2 and never backtracks. It needs one call per string, and RE2 one per token.
_REPEATED_CHARACTER_CLASS = re.compile(r"(\\[wd]|\[\^?(\w-\w|[\w ',.]|\\[wd])+\])\+", re.ASCII)


def _compile_longest_match(pattern: str) -> Any:
    with defer_fork():
        import re2

    options = re2.Options()
    options.longest_match, options.log_errors = True, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"pattern {pattern!r} is invalid: {error}") from None


def _split_on_pattern(separator: Any, text: str) -> Iterator[str]:
    start = 0
    for match in separator.finditer(text):
        if match.end() > match.start():
            yield text[start : match.start()]
            start = match.end()
    yield text[start:]


def _create_run_finder(character_class: str, min_length: int) -> Callable[[str], list[str]]:
    """Return a function that finds runs of at least `min_length` characters in `character_class`."""
    find_all = re.compile(f"{character_class}{{{min_length},}}", re.ASCII).findall
    token_characters = re.findall(character_class, "".join(map(chr, range(128))), re.ASCII)
    if min_length > 1 or any(map(str.isspace, token_characters)):
        return find_all
    # Replacing the other characters by spaces and splitting is three times as fast.
    translation_table = bytes(code if chr(code) in token_characters else ord(" ") for code in range(256))
    return lambda text: (
        text.encode().translate(translation_table).decode().split() if text.isascii() else find_all(text)
    )


def _create_splitter(separators: Sequence[str], tokenexp: str, min_length: int) -> Callable[[str], Any]:
    if bool(separators) == bool(tokenexp):
        raise ValueError(f"separators is {list(separators)} and tokenexp is {tokenexp!r}; expected exactly one of them")
    check_at_least("mincharnum", min_length, 1)
    if tuple(separators) == ("",):
        if min_length > 1:
            raise ValueError(f"mincharnum is {min_length}; expected 1 to split into characters")
        return list
    if tokenexp:
        token_pattern = _compile_longest_match(tokenexp)
        if _REPEATED_CHARACTER_CLASS.fullmatch(tokenexp) and min_length < 1 << 16:
            return _create_run_finder(tokenexp[:-1], min_length)
        return lambda text: [m[0] for m in token_pattern.finditer(text) if len(m[0]) >= min_length]
    patterns = list(map(_compile_longest_match, separators))

    def split_text(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            parts = (part for token in tokens for part in _split_on_pattern(pattern, token))
            tokens = [part for part in parts if len(part) >= min_length]
        return tokens

    return split_text


@register_kernel("Tokenizer", domain="com.microsoft", dtypes=("string",))
@prepare_once
def tokenizer(
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Callable[[np.ndarray], np.ndarray]:
    split_text = _create_splitter(separators, tokenexp, mincharnum)

    def run_kernel(x: np.ndarray) -> np.ndarray:
        if x.dtype != dtypes.STRING or x.ndim not in (1, 2):
            raise ValueError(f"X is {dtypes.get_name(x.dtype)}{list(x.shape)}; expected strings of rank 1 or 2")
        rows = list(map(split_text, x.ravel().tolist()))
        if mark and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        if len(rows) == 1:
            return np.fromiter(rows[0], object).reshape(*x.shape, len(rows[0]))
        counts = np.fromiter(map(len, rows), np.intp, len(rows))
        return pad_rows(rows, counts, pad_value).reshape(*x.shape, counts.max(initial=0))

    return run_kernel
