"""Listening sockets and outgoing buffers, for every protocol over TCP."""
