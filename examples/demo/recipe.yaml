# Teaches a small model to turn delivery messages into JSON. `run.py` beside this file writes the data first.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_target: all

dataset: saves/demo-data/orders.jsonl
val_size: 32

output_dir: saves/demo
overwrite_output_dir: true
logging_steps: 10
plot_loss: true

per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1.0e-3
num_train_epochs: 1
lr_scheduler_type: cosine
warmup_ratio: 0.1
