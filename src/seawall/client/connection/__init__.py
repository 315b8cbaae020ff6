"""The client's connection to a node: dialing, sending requests, and reconnecting."""
