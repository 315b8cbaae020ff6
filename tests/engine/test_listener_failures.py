"""A listener that fails on one log costs no other log its records."""

from seawall.engine import contract as ops

BAD, GOOD = (ops.TOPICS, b"bad"), (ops.TOPICS, b"good")


async def test_the_failed_log_is_reported_broken_and_the_others_are_heard(open_embedded):
    engine = open_embedded()
    hear = engine.appended

    def appended(log, epoch, record):
        if log == BAD:
            raise RuntimeError("a fault in one feed")
        hear(log, epoch, record)

    engine.appended = appended
    await engine.write(ops.Follow(BAD), ops.Follow(GOOD))
    positions = await engine.write(ops.Publish(b"bad", [b"a"]), ops.Publish(b"good", [b"b"]))
    assert all(isinstance(position, bytes) for position in positions)
    assert engine.heard[GOOD] == [(1, None, b"b")]
    assert [log for log, _ in engine.breaks] == [BAD]
    assert await engine.messages(BAD) == {1: b"a"}
