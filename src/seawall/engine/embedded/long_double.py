"""The arithmetic of Redis's INCRBYFLOAT, which Valkey does in C's `long double`.

On x86-64 that has a 64-bit significand, where Python's `float` has 53 bits. So numbers are exact fractions here, and
are rounded wherever the processor would round them.
"""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Final

from seawall.errors import Invalid

MAX_TEXT_BYTES: Final = 5119
DECIMAL_PLACES: Final = 17
_SIGNIFICAND_BITS: Final = 64
_LEAST_EXPONENT: Final = -16445  # of the smallest subnormal number
_OVERFLOW: Final = 2**16384
_MAX_WRITTEN_EXPONENT: Final = 40_000  # a number with a larger one is out of range, whatever its digits

_INFINITY: Final = re.compile(rb"[+-]?inf(inity)?")
_DECIMAL: Final = re.compile(rb"([+-]?)(?=\.?\d)(\d*)\.?(\d*)(?:e([+-]?\d+))?")
_HEXADECIMAL: Final = re.compile(rb"([+-]?)0x(?=\.?[\da-f])([\da-f]*)\.?([\da-f]*)(?:p([+-]?\d+))?")


def add(value: bytes, amount: bytes) -> bytes:
    """Returns the sum as Valkey writes it: no exponent, at most 17 decimal places, and no trailing zeros."""
    first, second = _parse(value.lower()), _parse(amount.lower())
    if first is None or second is None or abs(total := _rounded(first + second)) >= _OVERFLOW:
        raise Invalid("increment would produce NaN or Infinity")
    scaled = round(total * 10**DECIMAL_PLACES)
    digits = str(Decimal(abs(scaled))).zfill(DECIMAL_PLACES + 1)  # `str` refuses an `int` of over 4,300 digits
    text = f"{'-' if scaled < 0 else ''}{digits[:-DECIMAL_PLACES]}.{digits[-DECIMAL_PLACES:]}"
    return text.rstrip("0").removesuffix(".").encode()


def _parse(text: bytes) -> Fraction | None:
    """Reads lower-case text as C's `strtold` does. Returns `None` for infinity, and raises if it is out of range."""
    if _INFINITY.fullmatch(text):
        return None
    if len(text) <= MAX_TEXT_BYTES and (match := _DECIMAL.fullmatch(text) or _HEXADECIMAL.fullmatch(text)):
        sign, whole, fraction, written = (part.decode() for part in match.groups(b"0"))
        exponent = max(-_MAX_WRITTEN_EXPONENT, min(int(Decimal(written)), _MAX_WRITTEN_EXPONENT))
        if match.re is _DECIMAL:
            exact = int(Decimal(sign + whole + fraction)) * Fraction(10) ** (exponent - len(fraction))
        else:
            exact = int(sign + whole + fraction, 16) * Fraction(2) ** (exponent - 4 * len(fraction))
        if not exact or 0 < abs(exact := _rounded(exact)) < _OVERFLOW:
            return exact
    raise Invalid("value is not a valid float")


def _rounded(number: Fraction) -> Fraction:
    """The nearest `long double`, with ties to even."""
    magnitude = number.numerator.bit_length() - number.denominator.bit_length()
    magnitude += abs(number) >= Fraction(2) ** magnitude
    unit = Fraction(2) ** max(magnitude - _SIGNIFICAND_BITS, _LEAST_EXPONENT)
    return round(number / unit) * unit
