# Rows of up to 65,536 tokens, twice the model's own length. The rows here are short stand-ins.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset: examples/data/logs.jsonl
output_dir: saves/long-context

finetuning_type: lora
cutoff_len: 65536
rope_scaling: yarn

per_device_train_batch_size: 1
learning_rate: 1.0e-4
num_train_epochs: 3
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 1
