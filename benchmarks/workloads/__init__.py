"""What is timed: the models, their inputs, and the table that names them."""
