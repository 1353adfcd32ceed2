"""Performance and learning benchmarks. Run one with `python -m benchmarks.NAME`."""
