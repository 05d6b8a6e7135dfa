"""What `predict` needs beside a model: its questions, a journal of its answers, and their scores."""
