# LoRA over 4-bit weights, for a card that the 16-bit model does not fit. Needs the quantization extra.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset: examples/data/chat.jsonl
output_dir: saves/qlora

finetuning_type: lora
quantization_bit: 4

per_device_train_batch_size: 8
learning_rate: 1.0e-4
num_train_epochs: 3
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 1
