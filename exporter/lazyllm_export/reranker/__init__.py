"""Convert a cross-encoder to the int8 graph that scores passages."""
