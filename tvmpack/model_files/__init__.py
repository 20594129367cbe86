"""Read a model's file without compiling it."""
