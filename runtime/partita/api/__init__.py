"""The parts of the public API other than the session and its options."""
