"""How PyTorch's callables are treated while a function is traced, and the Python that stands in for some."""
