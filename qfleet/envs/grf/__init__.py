"""The adapter for Google Research Football."""
