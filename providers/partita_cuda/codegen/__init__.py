"""Translation of scalar expressions and loops into CUDA C++."""
