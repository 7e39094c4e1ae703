"""The tensor graph, its scalar expressions and the kernel IR."""
