"""A node: maps, topics and their feeds over an engine. It knows no protocol."""
