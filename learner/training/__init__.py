"""The training loop: scheduling, batch sources, evaluation, weight publishing and checkpoints."""
