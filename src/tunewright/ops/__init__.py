"""The batch forest and the operators that run on it. Each has a plain twin that any device can run."""
