"""How compiled code joins PyTorch's autograd."""
