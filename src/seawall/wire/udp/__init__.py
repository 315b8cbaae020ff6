"""Feeds over UDP: the packets, their seal, and recovery at both ends. docs/datagrams.md has the format.

Only `sockets` and `alarm` touch the system. Elsewhere callers pass the time, in seconds, and each end gives in `due`
the time at which it next needs to be called.
"""
