"""Shape rules of the data movement and indexing operators."""
