"""Neural network layers, losses and optimizers."""
