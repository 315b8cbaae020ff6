"""The positions that a browser is given, resumes from and acknowledges."""

import json
import secrets
from itertools import islice

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.http import told
from tests.support.waiting import until

each_transport = pytest.mark.parametrize("transport", ["sse", "websocket"])


@pytest.fixture
def name():
    return f"orders.{secrets.token_hex(4)}"


def items(events, count):
    return list(islice((event for event in events if event["type"] != "open"), count))


@each_transport
@pytest.mark.parametrize("earlier", [[], ["old"]], ids=["new topic", "used topic"])
async def test_a_browser_that_got_no_message_resumes_from_its_opening_position(door, name, transport, earlier):
    async with door.fabric() as fabric:
        for value in earlier:
            await fabric.topic(name).publish(value)
        with door.feed(transport, f"/subscribe/{name}") as events:
            await fabric.topic(name).publish("unread")
            opening = next(events)
        assert opening["type"] == "open"
        await fabric.topic(name).publish("while away")
    with door.feed(transport, f"/subscribe/{name}?since={opening['position']}") as events:
        assert [event["value"] for event in items(events, 2)] == ["unread", "while away"]


@each_transport
async def test_since_0_0_reads_all_of_a_topics_history_after_a_loss(door, name, transport):
    async with door.fabric() as fabric:
        await fabric.topic(name).publish_many([1, 2])
        with door.feed(transport, f"/subscribe/{name}?since=0-0") as events:
            await fabric.topic(name).publish_many([3, 4, 5])
            loss, *messages = items(events, 3)
    assert (loss["type"], loss.get("count")) == ("loss", None)
    assert [message["value"] for message in messages] == [1, 2]


async def test_an_event_source_that_was_cut_off_in_a_snapshot_gets_a_new_one(door, name):
    async with door.fabric() as fabric:
        await fabric.map(name).set("a", 1)
    with door.get(f"/watch/{name}", last_event_id="0-0") as response:
        events = (json.loads(line[6:]) for line in response if line.startswith(b"data: "))
        assert [event["type"] for event in items(events, 3)] == ["reset", "put", "synced"]


async def test_an_ack_of_a_position_that_was_not_sent_is_refused_and_skips_nothing(door, name):
    async with door.fabric() as fabric:

        async def behind():
            return [each.lag_events for each in await fabric.durables() if each.topic == name and not each.connected]

        with door.websocket(f"/subscribe/{name}?durable=tab&credit=1") as socket:
            told(socket, 1)
            await fabric.topic(name).publish({"position": "a-99"})
            unsent = await fabric.topic(name).publish("second")
            socket.send(json.dumps({"ack": told(socket, 1)[0]["position"]}))
            socket.send(json.dumps({"ack": unsent}))
            while (event := told(socket, 1)[0])["type"] == "state":
                pass
            assert (event["error"], event["message"]) == ("invalid", "that position has not been sent yet")
            with pytest.raises(ConnectionClosed, match="1008"):
                told(socket, 1)

        async def one_behind():
            return await behind() == [1]

        await until(one_behind)
