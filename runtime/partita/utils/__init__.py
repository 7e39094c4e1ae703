"""Process-level utilities that depend on no other subpackage."""
