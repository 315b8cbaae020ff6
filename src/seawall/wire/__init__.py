"""What server and client share of the wire: RESP framing, names and their limits."""
