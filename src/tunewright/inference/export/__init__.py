"""Turns a run into a model that stands alone: merged safetensors or GGUF, and an Ollama Modelfile."""
