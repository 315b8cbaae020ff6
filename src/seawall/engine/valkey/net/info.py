"""A server's answer to INFO or CLUSTER INFO. Proxies and managed services leave fields out, so none is assumed."""

from collections.abc import Mapping
from typing import NoReturn

from seawall.errors import Unavailable


class Info(dict[str, str]):
    """The fields by name. Indexing one that is absent raises `Unavailable`, which names the field and the server."""

    def __init__(self, text: bytes, server: object) -> None:
        lines = text.decode(errors="replace").splitlines()
        super().__init__(line.split(":", 1) for line in lines if ":" in line)
        self._server = server

    def require(self, name: str) -> None:
        if name not in self:
            self.__missing__(name)

    def __missing__(self, name: str) -> NoReturn:
        raise Unavailable(
            f"the INFO of the server at {self._server} has no {name}, which Seawall needs: "
            "connect to Valkey, or Redis 7.0 or later, with no proxy that changes its replies"
        )


def number(fields: Mapping[str, str], name: str) -> int:
    """Reads an optional count or size from INFO. Returns 0 if the field is absent or is not a number."""
    text = fields.get(name, "")
    return int(text) if text.isdecimal() else 0
