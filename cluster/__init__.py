"""Orchestration of a run: planning, the driver, and the runtimes that execute the actors and the learner."""
