"""Several processes as one job: starting them, talking among them, dealing out work, and ending together."""
