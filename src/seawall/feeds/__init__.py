"""Feeds: events encoded once and shared, with a cursor for each receiver.

Nothing here does I/O. The clock, the source of events and the outlets are handed in, so a simulation runs this code.
Times are stamps: microseconds on the engine's clock.
"""
