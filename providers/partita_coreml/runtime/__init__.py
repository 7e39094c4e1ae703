"""Compiling, caching, running and verifying Core ML models."""
