"""Events for browsers, as other parsers read them."""

import json

import hiredis
import pytest
from librt.strings import BytesWriter
from websockets.client import ClientProtocol
from websockets.protocol import State
from websockets.uri import parse_uri

from seawall.base.records import Record
from seawall.wire.web.events import RelayedFraming, WebFraming, text_frame


def written(framing, number, key, value):
    out = BytesWriter()
    framing.write(out, b"name", number, Record(number - 1, 0, 0, [0], [key], [value]), 0)
    return out.getvalue()


@pytest.mark.parametrize(("size", "header_size"), [(0, 2), (125, 2), (126, 4), (65_535, 4), (65_536, 10)])
def test_a_text_frame_has_the_shortest_header_for_its_size(size, header_size):
    client, frame = ClientProtocol(parse_uri("ws://node"), state=State.OPEN), text_frame(b"x" * size)
    client.receive_data(frame)
    assert [event.data for event in client.events_received()] == [b"x" * size]
    assert len(frame) == size + header_size


@pytest.mark.parametrize("number", [1, 9, 10, 999, 1000, 10**15])
def test_a_websocket_frame_is_as_long_as_its_event(number):
    framing, bare = (WebFraming(style, True, b"epoch") for style in ("websocket", "json"))
    assert written(framing, number, b"k", b"1") == text_frame(written(bare, number, b"k", b"1"))
    assert framing.encode_entries([b"k"], [b"1"]) == [text_frame(*bare.encode_entries([b"k"], [b"1"]))]


@pytest.mark.parametrize(
    ("key", "value", "fields"),
    [
        (None, b'{"a":\n1}', {"type": "put", "value": {"a": 1}}),
        (b'"\n', b"[1,\r2]", {"type": "put", "key": '"\n', "value": [1, 2]}),
        (b"\xff", b"two\nlines", {"type": "put", "key": "\udcff", "text": "two\nlines"}),
        (b"", b'"\xff"', {"type": "put", "key": "", "base64": "Iv8i"}),
        (b"k", b"", {"type": "put", "key": "k", "text": ""}),
        (b"k", None, {"type": "deleted", "key": "k"}),
    ],
)
def test_an_event_is_one_line_of_json_whether_or_not_it_is_relayed(key, value, fields):
    frame = written(WebFraming("sse", True, b"epoch"), 1_000_007, key, value)
    id, data, blank = frame.splitlines()
    assert (id, blank) == (b"id: epoch-1000007", b"")
    assert json.loads(data.removeprefix(b"data: ")) == {**fields, "position": "epoch-1000007"}
    relayed, reader = RelayedFraming(3, "sse", True, b"epoch"), hiredis.Reader()
    reader.feed(relayed.header(0, 0, 1) + written(relayed, 1_000_007, key, value))
    assert list(reader.gets()) == [b"frames", 3, [frame]]
