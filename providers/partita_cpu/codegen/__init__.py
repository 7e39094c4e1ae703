"""Generate LLVM IR and compile it. No other package imports llvmlite."""
