"""Token ids in, token ids out: the batching engine, its ways of running a model, its cache and its sampling."""
