"""Between messages and tokens: prompts as training rendered them, and replies with their tool calls."""
