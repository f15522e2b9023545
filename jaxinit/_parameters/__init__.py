"""What a parameter is: its layer, role, fans and stack, from a table or a forward pass."""
