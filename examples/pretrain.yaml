# Continued pre-training on plain text. A sample is cutoff_len tokens of packed documents.
model_name_or_path: Qwen/Qwen2.5-0.5B
dataset: examples/data/text.jsonl
output_dir: saves/pretrain

stage: pt
finetuning_type: full
cutoff_len: 2048

per_device_train_batch_size: 8
learning_rate: 2.0e-5
num_train_epochs: 1
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 1
