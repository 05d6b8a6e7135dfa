# Every weight trained, and sharded over all the visible cards.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset: examples/data/chat.jsonl
output_dir: saves/full

finetuning_type: full
sharding: zero3

per_device_train_batch_size: 2
learning_rate: 1.0e-5
num_train_epochs: 3
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 1
