# DPO on a chosen and a rejected answer. pref_loss may also be ipo, hinge, orpo or simpo.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dataset: examples/data/pairs.jsonl
output_dir: saves/dpo

stage: dpo
finetuning_type: lora
pref_loss: sigmoid
pref_beta: 0.1

per_device_train_batch_size: 8
learning_rate: 5.0e-6
num_train_epochs: 3
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 1
