"""PyTorch's operators and Fulmen's primitives: their schemas, result types, decompositions and eager forms."""
