"""Rendering of a comparison as tables, plots, JSON and an HTML page."""
