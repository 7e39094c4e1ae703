"""Kernels that sort partially: TopK and NonMaxSuppression."""
