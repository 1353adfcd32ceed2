"""Messages between the processes of a run: the control channel and the events for the driver."""
