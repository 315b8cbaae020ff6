"""How a line becomes a value, and a value a line again.

A line of JSON is stored as it is. A line of text is stored as a JSON string with a newline after the closing quote.
JSON readers ignore that newline, and no line of JSON has one, so the text `hi` and the JSON line `"hi"` each come back
as they were.
"""

import msgspec

NOT_JSON = (ValueError, msgspec.DecodeError, RecursionError)

check_json = msgspec.json.Decoder(msgspec.Raw).decode
"""Checks the syntax without building the value. It does not check that the bytes are UTF-8."""

_LF, _CR = b"\n\r"  # bytes are searched for a number several times as fast as for bytes
_decode_string = msgspec.json.Decoder(str).decode


def from_text(text: str) -> bytes:
    return msgspec.json.encode(text) + b"\n"


def as_line(value: bytes) -> bytes:
    """Any value, from any client, as one line."""
    if _LF not in value and _CR not in value:
        return value
    if value.endswith(b'"\n'):
        try:
            text = _decode_string(value)
        except NOT_JSON:
            pass
        else:
            if "\n" not in text and "\r" not in text:
                return text.encode()
    return as_json(value)


def as_json(value: bytes) -> bytes:
    """Any value as one line of JSON. What is not JSON becomes a string."""
    try:
        value.decode()
        check_json(value)
    except NOT_JSON:
        return msgspec.json.encode(value.decode(errors="backslashreplace"))
    return (value.translate(None, b"\r\n") if _LF in value or _CR in value else value).strip()
