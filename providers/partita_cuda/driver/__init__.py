"""All code that calls CuPy or an NVIDIA library. Only `detection` can be imported without them."""
