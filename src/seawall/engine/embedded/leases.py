"""The contract's operations on leases, which are entries like any other: stored, expired and undone with the maps."""

# mypyc: compile

from typing import final

from seawall.engine import contract as ops
from seawall.engine.embedded.maps import Maps


@final
class Leases:
    """Takes, renews and ends leases. A lease's token is the version of its entry."""

    def __init__(self, maps: Maps) -> None:
        self._maps = maps

    def acquire(self, op: ops.Acquire) -> int:
        if op.expect not in (ops.ANY, self._maps.version(op.db, op.key)):
            return 0
        token = self._maps.swap(ops.Swap(ops.LEASES + op.db, op.key, b"", ops.ABSENT, op.ttl))
        return token or -self._maps.version(ops.LEASES + op.db, op.key)

    def renew(self, op: ops.Renew) -> ops.Outcome:
        if not op.token or self._maps.version(ops.LEASES + op.db, op.key) != op.token:
            return ops.Outcome(0, 0)
        if op.values:
            self._maps.set(ops.Set(op.db, op.keys, op.values, op.ttl))
        self._maps.expire(ops.Expire(ops.LEASES + op.db, op.key, op.lease))
        return ops.Outcome(1, 0 if op.lease else op.token)

    def revoke(self, op: ops.Revoke) -> ops.Outcome:
        token = self._maps.version(ops.LEASES + op.db, op.key)
        self._maps.delete(ops.Delete(ops.LEASES + op.db, op.keys))
        return ops.Outcome(self._maps.delete(ops.Delete(op.db, op.keys)), token)
