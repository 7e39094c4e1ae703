"""The CUDA provider: a second back end of the compiler, on CuPy."""
