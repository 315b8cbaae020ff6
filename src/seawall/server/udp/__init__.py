"""Feeds by datagram, to one address or to a multicast group. Only `port` and `paths` do I/O."""
