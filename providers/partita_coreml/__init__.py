"""The Core ML provider: converts regions to ML Programs, with one op builder per operator."""
