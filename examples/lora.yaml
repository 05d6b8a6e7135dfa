# LoRA on questions and answers: the one to start from.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dataset: examples/data/chat.jsonl
output_dir: saves/lora

finetuning_type: lora
lora_rank: 8
lora_target: all

per_device_train_batch_size: 2
learning_rate: 3.0e-4
num_train_epochs: 3
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 1
