"""Elementwise operators, reductions, linear algebra, signal processing and random sampling."""
