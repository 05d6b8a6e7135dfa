"""What is trained: adapters, unfrozen layers, and the rows of new tokens."""
