"""An HTTP server that speaks OpenAI's protocol. Its modules need the `api` extra."""
