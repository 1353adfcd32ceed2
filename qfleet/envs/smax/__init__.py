"""The adapter for JaxMARL's SMAX, a StarCraft-like benchmark that does not need StarCraft II."""
