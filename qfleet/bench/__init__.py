"""`qfleet bench`: measures the throughput of each component on this machine, for a given config."""
