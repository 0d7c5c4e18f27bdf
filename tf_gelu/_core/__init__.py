"""The ops: their arguments, their table, their gradients and their tag."""
