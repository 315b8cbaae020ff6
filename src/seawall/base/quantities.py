"""Durations and sizes as people type them: `90`, `1.5s`, `10m`, `64MB`, `2 GiB`."""

import re
import sys
from datetime import timedelta

from seawall.errors import Invalid

Duration = float | timedelta

_QUANTITY = re.compile(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", re.ASCII | re.IGNORECASE)
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "ib")
}


def seconds(duration: Duration, what: str) -> float:
    """A positive, finite duration in seconds. `what` names it in the error."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= sys.float_info.max:
        raise Invalid(f"{what} must be a positive number of seconds or a timedelta, not {duration!r}")
    return value


def seconds_between(duration: Duration, what: str, least: float, most: float) -> float:
    """Like `seconds`, and raises `Invalid` outside these bounds."""
    if not least <= (value := seconds(duration, what)) <= most:
        raise Invalid(f"{what} must be from {least:g} to {most:g} seconds, not {value:g}")
    return value


def parse_duration(text: str) -> float:
    """Returns the seconds in text such as `500ms` or `2h`. A bare number is seconds."""
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _SECONDS:
        raise Invalid(f"{text!r} is not a duration: write it like 500ms, 30s, 10m, 2h or 7d")
    return float(match[1]) * _SECONDS[match[2].lower()]


def parse_size(text: str) -> int:
    """Returns the bytes in text such as `64MB`. A kilobyte is 1,024 bytes, however it is spelt."""
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _BYTES:
        raise Invalid(f"{text!r} is not a size: write it like 512KB, 64MB or 2GB")
    return int(float(match[1]) * _BYTES[match[2].lower()])


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def exact_size(size: int) -> str:
    """Bytes as a setting is written, in the largest unit that divides them: `1536MB`."""
    unit = next(unit for unit in ("tb", "gb", "mb", "kb", "b") if not size % _BYTES[unit])
    return f"{size // _BYTES[unit]}{unit.upper()}"


def exact_duration(seconds: float) -> str:
    """Seconds as a setting is written, in the largest unit that divides them: `90m`."""
    unit = next((unit for unit in "dhm" if not seconds % _SECONDS[unit]), "s")
    return f"{seconds / _SECONDS[unit]:.15g}{unit}"
