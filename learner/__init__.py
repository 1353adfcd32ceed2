"""The learner: networks, kernels, algorithms and the training loop."""
