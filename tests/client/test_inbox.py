"""`max_age` in the client's buffer, on a clock that the test sets."""

from seawall import Loss
from seawall.client.codec import Codec
from seawall.client.feeds.inbox import Inbox


def inbox_with(stamps, credits):
    inbox = Inbox(Codec(bytes), False, lambda *credit: credits.append(credit), lambda: None)
    inbox.opened({b"epoch": b"e", b"after": 0, b"head": 0, b"afresh": 0, b"max_lag": 0, b"max_age": 1000}, 0)
    flat = [part for n, stamp in enumerate(stamps) for part in (int(stamp * 1e6), None, b"%d" % n)]
    inbox.receive([b"events", 1, 500_000, 1, flat], 0.5)
    return inbox


def test_events_are_decoded_together_and_those_that_then_expire_become_a_loss():
    inbox = inbox_with([0, 0, 0, 0.5, 0.5], [])
    assert inbox.refill(0.5) and len(inbox.ready) == 5 and inbox.expires == 1
    inbox.ready.pop()
    inbox.put_back()
    inbox.refill(1.2)
    loss = inbox.ready.pop()
    assert isinstance(loss, Loss) and (loss.count, loss.position) == (2, "e-3")
    inbox.refill(1.2)
    assert [event.value for event in reversed(inbox.ready)] == [b"3", b"4"] and inbox.expires == 1.5
    inbox.ready.clear()
    assert (inbox.delivered, inbox.lost, inbox.buffered) == (3, 2, 0)


def test_credit_never_counts_more_stale_than_taken_while_the_loss_waits():
    credits = []
    inbox = inbox_with([0, 0, 0], credits)
    inbox.refill(2)
    inbox.report(2)
    inbox.ready.pop()
    inbox.report(2)
    assert [(taken, stale) for taken, _, stale in credits] == [(0, 0), (2, 2), (3, 3)]
