"""The Ray runtime and its Ray Tune integration. No other part of `cluster` imports Ray or Redis."""
