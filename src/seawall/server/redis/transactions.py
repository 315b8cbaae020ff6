"""MULTI, EXEC and DISCARD. A transaction's operations go to the engine in one batch."""

from seawall.base.limits import MAX_ARGUMENTS, MAX_REQUEST_BYTES
from seawall.errors import Denied
from seawall.server.redis.client import RedisClient, Transaction
from seawall.server.redis.spec import Spec, Table, Trait
from seawall.server.resp import replies
from seawall.server.resp.arguments import Refusal
from seawall.wire import resp
from seawall.wire.resp.commands import ARGUMENT_OVERHEAD_BYTES, Command

TABLE: Table = Table()


@TABLE.command("multi", 1, Trait.NOT_IN_MULTI)
def multi(client: RedisClient, command: Command) -> None:
    client.transaction = Transaction()
    client.say(resp.OK)


@TABLE.command("exec", 1, Trait.NOT_QUEUED)
def exec_(client: RedisClient, command: Command) -> None:
    """Plans all the queued commands. If any is denied, or they are too large together, none of them runs."""
    transaction = _end(client, "EXEC")
    if transaction.failed:
        raise Refusal("EXECABORT Transaction discarded because of previous errors.")
    ops, pending, db = len(client.batch.ops), len(client.pending), client.db
    client.say(b"*%d\r\n" % len(transaction.commands))
    for handler, queued in transaction.commands:
        if isinstance(error := client.run(handler, queued), Denied):
            cause = replies.failure(error)[1:-2].decode(errors="replace")
        elif len(client.batch.ops) - ops > 2 * MAX_ARGUMENTS:
            cause = "the transaction is larger than one command may be"
        else:
            continue
        del client.batch.ops[ops:], client.pending[pending:]  # none of them has run yet
        client.db = db
        raise Refusal(f"EXECABORT Transaction discarded because of: {cause}")


@TABLE.command("discard", 1, Trait.NOT_QUEUED)
def discard(client: RedisClient, command: Command) -> None:
    _end(client, "DISCARD")
    client.say(resp.OK)


def queue(client: RedisClient, transaction: Transaction, spec: Spec, command: Command) -> None:
    """Keeps a command for EXEC. Raises `Refusal` if it is not allowed in a transaction, or there is no room for it."""
    if Trait.NOT_IN_MULTI in spec.traits:
        raise Refusal(f"ERR Command '{spec.name}' not allowed inside a transaction")
    transaction.size_bytes += sum(map(len, command))
    transaction.arguments += len(command)
    if transaction.size_bytes > MAX_REQUEST_BYTES or transaction.arguments > MAX_ARGUMENTS:
        transaction.commands.clear()
        raise Refusal("ERR the transaction is larger than one command may be")
    if not client.connection.may_retain_more:
        raise Refusal("ERR the node has too many large requests under way: try again")
    transaction.commands.append((spec.handler, command))
    client.connection.retain(transaction.size_bytes + ARGUMENT_OVERHEAD_BYTES * transaction.arguments)
    client.say(b"+QUEUED\r\n")


def _end(client: RedisClient, name: str) -> Transaction:
    transaction, client.transaction = client.transaction, None
    if not transaction:
        raise Refusal(f"ERR {name} without MULTI")
    return transaction
