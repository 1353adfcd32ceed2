"""Discovery and parsing of the run directories of qfleet and PyMARL."""
