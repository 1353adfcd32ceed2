"""Grouping of runs into tasks and methods, and their scores and statistics."""
