"""Steps that check several guessed tokens at once, and keep those that the model would have chosen."""
