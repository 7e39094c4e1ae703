"""Load a file, bytes or a ModelProto as a `Model`."""
