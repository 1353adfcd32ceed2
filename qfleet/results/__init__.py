"""`qfleet report`: learning curves, tables and statistics computed from run directories."""
