"""Using a trained model: generation, prediction and its metrics, export, and the HTTP server."""
