"""Shape rules of the arithmetic, linear algebra and signal operators."""
