"""Changes a running cluster to match a plan: moves slots and replicas, one safe step at a time."""
