"""The node's support for clients' caches: invalidations and leases."""
