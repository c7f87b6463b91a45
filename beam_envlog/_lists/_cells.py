"""Gives the cells of a spreadsheet's column one type: booleans, whole numbers, other numbers or text."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}  # Among text, these are text.
_LARGEST_WHOLE = 2**63 - 1
_SAFE_DIGITS = 15  # A float keeps any number of this many digits.


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    """A leading zero makes a code, such as 007, and no number."""
    whole = rf"0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{thousands}'\u2019\s]\d{{3}})+"
    return re.compile(rf"[-+\u2212]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d{{1,2}})?", re.ASCII)


_NUMBERS = {".": _pattern(".", ",\xa0\u202f"), ",": _pattern(",", ".\xa0\u202f")}  # The keys are decimal marks.


def _marks(cell: str) -> set[str]:
    """The decimal marks under which this is a number."""
    return {mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)}


def decimal_mark(columns: Sequence[Sequence[str]], separator: str) -> str | None:
    """That of a whole file, from the cells that allow only one. It is None where the file leaves that open."""
    every = {cell for cells in columns for cell in cells}
    certain = {mark for cell in every if len(marks := _marks(cell.strip())) == 1 for mark in marks}
    if certain:
        return certain.pop() if len(certain) == 1 else None
    # Spreadsheets separate by semicolons where the comma is the decimal mark.
    is_in_use = {mark: any(mark in cell and _marks(cell.strip()) for cell in every) for mark in ".,"}
    if separator == ";":
        return None if is_in_use["."] else ","
    return None if is_in_use[","] else "."


def typed(cells: Sequence[str], usual_mark: str | None) -> list[Any]:
    """None stands for an empty cell. It raises ValueError for a number that is ambiguous or would be rounded."""
    texts = [cell.strip() for cell in cells]
    filled = [text for text in texts if text.lower() not in _NO_VALUE]
    if filled and all(text.lower() in _BOOLEANS for text in filled):
        return [_BOOLEANS.get(text.lower()) for text in texts]
    if not filled or not all(allowed := list(map(_marks, filled))):
        return [text or None for text in texts]
    common = set.intersection(*allowed)
    mark = common.pop() if len(common) == 1 else usual_mark
    digits = {text: _digits(text, marks, mark) for text, marks in zip(filled, allowed)}
    numbers: dict[str, float]
    if all(own.lstrip("-").isdigit() for own in digits.values()):
        if any(abs(Decimal(own)) > _LARGEST_WHOLE for own in digits.values()):  # Such numbers are codes.
            return [text or None for text in texts]
        numbers = {text: int(own) for text, own in digits.items()}
    else:
        numbers = {text: _as_float(text, own) for text, own in digits.items()}
    return list(map(numbers.get, texts))


def _as_float(text: str, digits: str) -> float:
    number = float(digits)
    if len(digits) <= _SAFE_DIGITS:
        return number
    written = Decimal(digits)
    # A program prints a float in the fewest digits that tell it apart, or else rounds it to a fixed number of them.
    is_shortest = written == Decimal(repr(number)) and ("e" in digits.lower() or abs(number) < 2**53)
    if not is_shortest and 2 * abs(written - Decimal(number)) > Decimal(1).scaleb(int(written.as_tuple().exponent)):
        raise ValueError(f"{text[:60]} would be rounded to {number!r}, as the column has fractions. Write fewer digits")
    return number


def _digits(text: str, allowed: set[str], mark: str | None) -> str:
    """The number as Python writes it."""
    if len(allowed) == 1:
        (mark,) = allowed
    elif mark is None and (whole := re.sub("[.,]", "", text)) != text:
        raise ValueError(f"{text} may be {whole} or {text.replace(',', '.')}. Write {whole}, or {text}0")
    return re.sub(rf"[^-\deE{mark or '.'}]", "", text.replace("\u2212", "-")).replace(",", ".")


def looks_like_number(cell: str) -> bool:
    return bool(_marks(cell.strip()))
