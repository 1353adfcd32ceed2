"""One-step cooperative games, defined by a shared payoff array."""
