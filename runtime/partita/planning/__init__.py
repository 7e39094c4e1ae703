"""Turn a loaded graph into an executable plan: simplification, partitioning and placement."""
