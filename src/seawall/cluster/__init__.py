"""Runs and manages a Valkey Cluster.

`supervise` starts it, `inspect` reads its state, `placement` plans where its copies go, and `rebalance` carries a plan
out. Only planning needs the extra `cluster`.
"""
