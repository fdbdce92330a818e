"""The built-in executors that are written in Python, and passes for transforms."""
