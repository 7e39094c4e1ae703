"""Eager execution of single operators. Each call runs a cached session of one node."""
