"""The compile pipeline, and the code that the CPU and CUDA back ends share."""
