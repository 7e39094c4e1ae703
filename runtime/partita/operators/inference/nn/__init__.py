"""Shape rules of the neural network operators."""
