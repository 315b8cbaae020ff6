"""Draws for people: tables, columns, progress bars and text that is safe for a terminal."""
