"""Parsing, validation, defaults and the stored form of a run's config."""
