"""Shape rules of the image operators."""
