"""Link and run compiled programs. Imports neither `codegen` nor `kernels`."""
