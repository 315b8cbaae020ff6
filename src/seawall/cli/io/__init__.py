"""Reads and writes files and pipes, and the formats in them."""
