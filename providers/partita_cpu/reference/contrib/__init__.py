"""com.microsoft operators that belong to no other family and have no decomposition."""
