"""Decompositions of the attention operators and rotary embeddings."""
