"""What `jit` and a compiled module need besides the compiler."""
