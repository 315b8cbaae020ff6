"""A node's receivers: what they follow, the rules that apply to them, and their saved positions."""
