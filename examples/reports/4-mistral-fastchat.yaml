# Mistral-7B LoRA in the keys of FastChat's train_lora.py, under ZeRO-2 with offload, on two Ascend 910Bs.
model_name_or_path: mistralai/Mistral-7B-v0.1
data_path: examples/data/conversations.jsonl
output_dir: saves/4-mistral-fastchat

lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
num_train_epochs: 2
per_device_train_batch_size: 8
per_device_eval_batch_size: 2
gradient_accumulation_steps: 1
evaluation_strategy: "no"
save_strategy: steps
save_steps: 1200
save_total_limit: 100
learning_rate: 2e-5
weight_decay: 0.0
warmup_ratio: 0.03
lr_scheduler_type: cosine
logging_steps: 1
model_max_length: 1024
deepspeed: playground/deepspeed_config_s2.json
