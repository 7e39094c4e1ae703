"""One module for each kind of kernel op. The fixed part of a kernel's body is in a .cu file."""
