"""A connection's states, as two tables: one for its life and its output, and one for its input.

    connecting --> open <--------> blocked
                    | finish          | finish
                    v                 v
                  closing <------> flushing         "full" moves right, and "room" moves left
                    | shut
                    v
                 lingering                          "end" moves every state to closed

An event that a state does not list leaves the state as it is. So a second `finish` does nothing, and nothing reopens a
connection. The tables are read only when an event happens: `BufferedSocket` then copies what the new state permits to
its attributes, and a request reads those.
"""

from typing import Final, Literal, NamedTuple

State = Literal["connecting", "open", "blocked", "closing", "flushing", "lingering", "closed"]
Event = Literal["made", "full", "room", "finish", "shut", "end"]
"""made: the transport is ready. full, room: the kernel's send buffer has filled, or can take more. finish: the node
wants an orderly close. shut: the last byte has been written. end: the connection was cut off or lost.
"""


class Row(NamedTuple):
    """What one state permits, and the events that leave it."""

    open: bool
    """Whether input is served and new frames are accepted. Otherwise both are discarded."""
    blocked: bool
    """Whether the outbox must wait for room in the socket."""
    direct: bool
    """Whether a new frame may skip the outbox."""
    moves: dict[Event, State]


STATES: Final[dict[State, Row]] = {
    #                 open   blocked direct moves
    "connecting": Row(False, False,  False, {"made": "open", "end": "closed"}),
    "open":       Row(True,  False,  True,  {"full": "blocked", "finish": "closing", "end": "closed"}),
    "blocked":    Row(True,  True,   False, {"room": "open", "finish": "flushing", "end": "closed"}),
    "closing":    Row(False, False,  False, {"full": "flushing", "shut": "lingering", "end": "closed"}),
    "flushing":   Row(False, True,   False, {"room": "closing", "end": "closed"}),
    "lingering":  Row(False, False,  False, {"end": "closed"}),
    "closed":     Row(False, False,  False, {}),
}  # fmt: skip

InputState = Literal["reading", "paused", "ended"]
InputEvent = Literal["pause", "resume", "eof"]

INPUT_STATES: Final[dict[InputState, dict[InputEvent, InputState]]] = {
    "reading": {"pause": "paused", "eof": "ended"},
    "paused": {"resume": "reading", "eof": "ended"},
    "ended": {},
}
"""The socket is read only while "reading". It is "paused" while too much input waits to be served, and "ended" once
the peer has shut down its side. Input that was read earlier is still served in all three. Only RESP connections use
this table: an HTTP connection takes one request at a time, and keeps no backlog.
"""
