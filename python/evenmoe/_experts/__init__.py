"""The experts call: its arguments, its forward pass and its backward pass."""
