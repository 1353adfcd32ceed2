"""The run directory: its files, its lease, its checkpoints, and the validation of a resume."""
