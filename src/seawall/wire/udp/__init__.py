"""Feeds over UDP: the packets, their seal, and recovery at both ends. docs/datagrams.md has the format.

Nothing here does I/O. Callers pass the time, in seconds, and each end says in `due` when it next wants waking.
"""
