"""The routes from token sequences to log-probabilities. `scorer.py` is the way in."""
