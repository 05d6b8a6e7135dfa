# LoRA with the frozen weights' products in FP8, on Hopper or later. A CPU emulates it, slowly.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset: examples/data/chat.jsonl
output_dir: saves/fp8

finetuning_type: lora
precision: fp8

per_device_train_batch_size: 8
learning_rate: 1.0e-4
num_train_epochs: 3
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 1
