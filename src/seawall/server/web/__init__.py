"""The node's HTTP port."""
