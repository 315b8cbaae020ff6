"""The Valkey engine: any number of nodes over one Valkey, standalone or Cluster."""
