"""PyTorch's tensors, modes and settings. `private` has all the private parts of it that Fulmen calls."""
