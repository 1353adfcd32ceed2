"""The algorithms: one module for each family, with its networks, bootstrap values and loss."""
