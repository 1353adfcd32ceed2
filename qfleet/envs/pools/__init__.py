"""Pools, which step many environments asynchronously, in process or in supervised subprocesses."""
