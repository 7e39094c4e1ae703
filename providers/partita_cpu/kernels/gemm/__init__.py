"""Matrix multiplication kernels, which also compute direct convolutions."""
