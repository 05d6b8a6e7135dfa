"""From a checkpoint to per-token log-probabilities: loading, tuning, running and saving a model."""
