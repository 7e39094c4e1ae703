"""The CPU provider: a compiled tier on LLVM, and a NumPy tier for all other nodes."""
