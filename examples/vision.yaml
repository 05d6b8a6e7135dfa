# LoRA on questions about pictures, with the vision tower frozen. Needs the vision extra.
model_name_or_path: Qwen/Qwen2.5-VL-3B-Instruct
dataset: examples/data/pictures.jsonl
output_dir: saves/vision

finetuning_type: lora
freeze_vision_tower: true
image_max_pixels: 262144

per_device_train_batch_size: 8
learning_rate: 1.0e-4
num_train_epochs: 3
lr_scheduler_type: cosine
warmup_ratio: 0.1
logging_steps: 1
