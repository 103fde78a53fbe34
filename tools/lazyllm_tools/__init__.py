"""The commands. Their flags are the public interface; the modules are internal."""
