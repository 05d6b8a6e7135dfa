# For `tunewright export`, after lora.yaml: merges the adapter. Add export_format=gguf for llama.cpp.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
adapter_name_or_path: saves/lora
export_dir: saves/lora-merged
