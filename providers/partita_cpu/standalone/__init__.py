"""Operators that the compiler's IR cannot express, each compiled as its own region."""
