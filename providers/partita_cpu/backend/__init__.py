"""Turn the compiler's program into a linked CPU program."""
