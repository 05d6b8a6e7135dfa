# ChatGLM2-6B LoRA in LLaMA-Factory's keys of 2023, on a V100.
model_name_or_path: THUDM/chatglm2-6b
dataset: examples/data/chat.jsonl
output_dir: saves/5-chatglm2-lora

stage: sft
do_train: true
template: chatglm2
finetuning_type: lora
lora_target: query_key_value
overwrite_cache: true
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
lr_scheduler_type: cosine
logging_steps: 10
save_steps: 10
learning_rate: 5e-5
num_train_epochs: 3.0
plot_loss: true
