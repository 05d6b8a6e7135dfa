"""Using a trained model.

`weights` loads it as training left it. `model.TunedModel` joins `chat` (messages) to `generation` (tokens), and
`rewards.RewardModel` scores answers instead. `prediction`, `server` and `export` are what the commands add to those.
"""
