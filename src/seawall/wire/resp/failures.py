"""Errors as the native protocol carries them: `CODE message`."""

from seawall.errors import Error, Overloaded

NO_ROOM_TO_CONNECT = "ERR max number of clients reached"
"""The refusal of a connection past the limit. It is Valkey's text, which Redis clients recognise."""

_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def to_text(error: Error) -> str:
    """For `Overloaded`, the milliseconds to wait come between the code and the message."""
    if isinstance(error, Overloaded):
        return f"{error.code} {round(error.retry_after * 1000)} {error}"
    return f"{error.code} {error}"


def from_text(text: str) -> Error:
    code, _, message = text.partition(" ")
    if code == Overloaded.code:
        wait, _, message = message.partition(" ")
        return Overloaded(message, int(wait) / 1000)
    return _BY_CODE[code](message) if code in _BY_CODE else Error(text)
