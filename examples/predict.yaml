# For `tunewright predict`, after lora.yaml: answers other questions, and scores the answers.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
adapter_name_or_path: saves/lora
eval_dataset: examples/data/questions.jsonl
output_dir: saves/lora-predictions
max_new_tokens: 64
