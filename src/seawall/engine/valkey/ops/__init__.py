"""Turns the engine's operations into steps of the Lua scripts, and the replies into results."""
