"""Between the extension's traces and the Python that reads, edits or runs them."""
