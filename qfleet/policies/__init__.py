"""Evaluation, video rendering, loading and export of a run's trained policy."""
