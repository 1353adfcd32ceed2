"""Types and utilities that every other package may import: errors, settings, specs, seeding and counters."""
