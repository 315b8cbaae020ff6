"""What one server believes about the cluster: its answer to CLUSTER NODES."""

from dataclasses import dataclass

from seawall.engine.valkey.address import Endpoint

SLOTS = 16384


@dataclass(frozen=True)
class Member:
    id: str
    endpoint: Endpoint
    primary: str | None
    """The id of the member that it is a replica of."""
    slots: tuple[range, ...]
    doubted: bool
    """It is thought to have failed, or has not been properly met yet."""


View = dict[Endpoint, Member]


def parse(text: bytes) -> View:
    members = (_member(*line.split()) for line in text.decode().splitlines())
    return {member.endpoint: member for member in members}


def _member(id: str, address: str, flags: str, primary: str, *rest: str) -> Member:
    host, _, port = address.partition("@")[0].rpartition(":")
    spans = [span.split("-") for span in rest[4:] if not span.startswith("[")]  # a bracket marks a slot on the move
    return Member(
        id=id,
        endpoint=Endpoint(host, int(port)),
        primary=None if primary == "-" else primary,
        slots=tuple(range(int(span[0]), int(span[-1]) + 1) for span in spans),
        doubted=not {"fail", "fail?", "handshake", "noaddr"}.isdisjoint(flags.split(",")),
    )
