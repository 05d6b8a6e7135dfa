"""Every key that LLaMA-Factory, transformers or FastChat has had, other than the fields in `sections`.

A group maps each key to its harmless value, or a tuple of them; null is always harmless. Any other value is noted
(`NO_EFFECT`) or refused (`REFUSED`). To honour a key, delete it here and add its field.
"""

from typing import Any, NamedTuple


class Group(NamedTuple):
    reason: str
    keys: dict[str, Any]


RENAMED = {
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
    "badam_switch_block_every": "badam_switch_interval",
    "cache_path": "tokenized_path",
    "dev_ratio": "val_size",
    "dpo_beta": "pref_beta",
    "dpo_ftx": "pref_ftx",
    "dpo_loss": "pref_loss",
    "dpo_ref_model": "ref_model",
    "dpo_ref_model_checkpoint": "ref_model_adapters",
    "evaluation_strategy": "eval_strategy",
    "hf_auth_token": "hf_hub_token",
    "image_dir": "media_dir",
    "lora_bf16_mode": "pure_bf16",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_target",
    "model_max_length": "cutoff_len",
    "name_module_trainable": "freeze_trainable_modules",
    "neft_alpha": "neftune_noise_alpha",
    "new_special_tokens": "add_special_tokens",
    "no_cuda": "use_cpu",
    "num_layer_trainable": "freeze_trainable_layers",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "ppo_logger": "report_to",
    "prompt_template": "template",
    "ref_model_checkpoint": "ref_model_adapters",
    "reward_model_checkpoint": "reward_model_adapters",
    "sft_packing": "packing",
    "source_prefix": "default_system",
    "system_prompt": "default_system",
    "use_cache": "use_kv_cache",
}

# Keys that `dialects` and `sharding` turn into others.
TRANSLATED = {
    "adafactor": "`optim: adafactor`.",
    "checkpoint_dir": "`adapter_name_or_path`; for full and freeze tuning, `model_name_or_path`.",
    "data_path": "Marks a FastChat command: `dataset` is this file, with FastChat's prompt and defaults.",
    "data_seed": "Accepted when it equals `seed`, which orders the data. Refused otherwise.",
    "deepspeed": "A DeepSpeed file or mapping: `sharding`, `offload`, and the training values that it states.",
    "eval_data_path": "`eval_dataset` is this file.",
    "fp8": "`precision: fp8`, unless `precision` is given.",
    "fsdp": "`sharding` and `offload`.",
    "fsdp_config": "With `fsdp`: `sharding`, `offload` and `gradient_checkpointing`.",
    "image_resolution": "`image_max_pixels`; a value up to 2048 is a side, and is squared.",
    "max_source_length": "`cutoff_len` is its sum with `max_target_length` (512 each by default).",
    "max_target_length": "See `max_source_length`.",
    "orpo_beta": "`pref_beta`, for `stage: orpo`.",
    "q_lora": "`quantization_bit: 4`.",
    "resume_lora_training": "The opposite of `create_new_adapter`.",
    "train_mm_proj_only": "Freezes the vision tower and the language model, and unfreezes the projector.",
    "use_muon": "`optim: muon`.",
    "video_resolution": "`video_max_pixels`; a value up to 2048 is a side, and is squared.",
}
TRANSLATED_SWITCHES = ("adafactor", "fp8", "q_lora", "resume_lora_training", "train_mm_proj_only", "use_muon")

# transformers' names for the optimizers that we have.
OPTIMIZERS = {
    "adamw": (
        "adamw_torch", "adamw_torch_fused", "adamw_torch_npu_fused", "adamw_torch_xla", "adamw_apex_fused", "adamw_hf",
        "paged_adamw_32bit",
    ),
    "adamw_8bit": ("adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"),
}  # fmt: skip

# Other trainers' words, which are too far from ours for spelling to suggest the right key.
LOOKALIKES = {
    "base_model": "model_name_or_path",
    "lr": "learning_rate",
    "max_seq_len": "cutoff_len",
    "max_seq_length": "cutoff_len",
    "micro_batch_size": "per_device_train_batch_size",
    "sequence_len": "cutoff_len",
    "target_modules": "lora_target",
}

# Values of honoured keys.
REFUSED_VALUES = {
    "stage": {"ppo": "PPO is not supported; learn from preferences with stage dpo, kto or rm"},
    "pref_loss": {"kto_pair": "for KTO, use stage: kto"},
    "finetuning_type": {"oft": "OFT is not supported; use lora, freeze or full"},
    "lr_scheduler_type": dict.fromkeys(
        ("reduce_lr_on_plateau", "greedy"), "schedules that follow a metric are not supported"
    ),
    "save_strategy": {"best": "use steps or epoch, with load_best_model_at_end"},
}

# fmt: off
OTHER_TRACKERS = (
    "azure_ml", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "flyte", "kubeflow", "mlflow", "neptune",
    "swanlab", "trackio", "wandb",
)

REFUSED = (
    Group("bitsandbytes is the only quantiser", {"quantization_method": ("bnb", "bitsandbytes")}),
    Group("audio, and cropping images into tiles on request, are not supported", {
        "audio_sampling_rate": 16000, "use_audio_in_video": False, "image_do_pan_and_scan": False,
        "crop_to_patches": False,
    }),
    Group("the optimizers are those of optim", {
        "use_adam_mini": False, "use_galore": False, "use_apollo": False, "use_badam": False,
    }),
    Group("the only loss is plain cross-entropy on labelled tokens", {
        "label_smoothing_factor": 0, "moe_aux_loss_coef": 0, "use_dft_loss": False, "use_asft_loss": False,
        "use_eaft_loss": False, "ignore_pad_token_for_loss": True,
    }),
    Group("the losses on pairs are those of pref_loss", {"pref_bco_weight": 0, "ld_alpha": None}),
    Group("LoRA+ has no separate rate for embeddings", {"loraplus_lr_embedding": 1e-6}),
    Group("changing the model's architecture is not supported", {
        "shift_attn": False, "mixture_of_depths": None, "use_llama_pro": False,
    }),
    Group("tokens can only be added, by add_tokens and add_special_tokens", {
        "new_special_tokens_config": None, "init_special_tokens": "noise_init", "split_special_tokens": False,
    }),
    Group("the tool syntax is the template's; choose another template", {"tool_format": None}),
    Group("give the adapter's own folder in adapter_name_or_path", {"adapter_folder": None}),
    Group("set split in the data set's entry in dataset_info.json", {"split": "train"}),
    Group("samples are drawn at random, or in order with disable_shuffling; batches have no padding to save", {
        "group_by_length": False, "sortish_sampler": False, "train_sampling_strategy": "random",
    }),
    Group("a resumed run always continues at the sample where it stopped", {"ignore_data_skip": False}),
    Group("beam search is not supported", {"num_beams": 1, "eval_num_beams": 1, "generation_num_beams": 1}),
    Group("it belongs to LLaMA-Factory's retired benchmark command", {
        "task": None, "task_dir": None, "lang": None, "n_shot": None, "save_dir": None, "download_mode": None,
    }),
    Group("training takes per_device_train_batch_size", {"batch_size": None}),
    Group("exports are 16-bit safetensors, or GGUF with export_format: gguf", {
        "export_quantization_bit": "none", "export_legacy_format": False,
    }),
    Group("other training back ends are not supported", {
        "use_kt": False, "use_mca": False, "use_megatron_bridge": False, "use_hyper_parallel": False,
    }),
)

NO_EFFECT = (
    Group("Kernels and memory use are chosen by the plan.", {
        "flash_attn": ("auto", False), "use_unsloth": False, "use_unsloth_gc": False, "enable_liger_kernel": False,
        "use_liger_kernel": False, "liger_kernel_config": None, "use_v1_kernels": False, "use_reentrant_gc": True,
        "gradient_checkpointing_kwargs": None, "low_cpu_mem_usage": True, "offload_folder": "offload",
        "auto_find_batch_size": False, "torch_empty_cache_steps": None, "torch_compile_backend": None,
        "torch_compile_mode": None, "torchdynamo": None, "jit_mode_eval": False, "use_ipex": False,
        "use_kv_cache": (True, False), "past_index": -1, "full_determinism": False,
    }),
    Group("`precision` decides every number format.", {
        "tf32": False, "bf16_full_eval": False, "fp16_full_eval": False, "fp16_opt_level": "O1",
        "fp16_backend": "auto", "half_precision_backend": "auto", "upcast_layernorm": False,
        "upcast_lmhead_output": False, "fp8_backend": "auto", "fp8_enable_fsdp_float8_all_gather": False,
    }),
    Group("Data is tokenized once, cached, and batched without padding.", {
        "dataloader_num_workers": 0, "dataloader_pin_memory": True, "dataloader_persistent_workers": False,
        "dataloader_prefetch_factor": None, "dataloader_multiprocessing_context": None, "dataloader_in_order": True,
        "preprocessing_batch_size": 1000, "data_shared_file_system": False, "lazy_preprocess": False,
        "use_fast_tokenizer": True, "padding_side": "right", "reserved_label_len": 1, "remove_unused_columns": True,
        "label_names": None, "length_column_name": "length", "dispatch_batches": False, "split_batches": False,
    }),
    Group("Evaluation reports the loss, in batches that the plan sizes.", {
        "per_device_eval_batch_size": 8, "eval_accumulation_steps": None, "eval_delay": 0,
        "prediction_loss_only": (True, False), "eval_do_concat_batches": True, "eval_use_gather_object": False,
        "batch_eval_metrics": False, "include_for_metrics": None, "include_inputs_for_metrics": False,
        "use_legacy_prediction_loop": False,
    }),
    Group("Devices and processes are set up without it.", {
        "local_rank": (-1, 0), "ddp_backend": None, "ddp_find_unused_parameters": False,
        "ddp_bucket_cap_mb": None, "ddp_broadcast_buffers": False, "ddp_static_graph": False, "xpu_backend": None,
        "sharded_ddp": None, "fsdp_min_num_params": 0, "fsdp_transformer_layer_cls_to_wrap": None,
        "accelerator_config": None, "parallelism_config": None, "tp_size": (0, 1), "mp_parameters": None,
        "average_tokens_across_devices": True, "use_mps_device": False, "tpu_num_cores": None,
        "tpu_metrics_debug": False, "master_addr": None, "master_port": None, "ray_num_workers": 1,
        "ray_init_kwargs": None, "ray_run_name": None, "ray_storage_path": None, "ray_storage_filesystem": None,
        "ray_scope": "last", "resources_per_worker": None, "placement_strategy": "PACK",
    }),
    Group("Logs and checkpoints have one form, and tokens are always counted.", {
        "include_num_input_tokens_seen": (True, False, "all", "non_padding"),
        "include_tokens_per_second": (True, False), "include_effective_tokens_per_second": (True, False),
        "log_level": "passive", "log_level_replica": "warning", "log_on_each_node": True, "disable_tqdm": False,
        "logging_nan_inf_filter": True, "skip_memory_metrics": True, "debug": None, "print_param_status": False,
        "save_safetensors": True, "save_on_each_node": False, "enable_jit_checkpoint": (True, False),
        "restore_callback_states_from_checkpoint": False, "disable_version_checking": False,
    }),
    Group("The only tracker is TensorBoard.", {
        "run_name": None, "project": "huggingface", "trackio_space_id": None, "trackio_bucket_id": None,
        "trackio_static_space_id": None, "use_swanlab": False, "swanlab_project": "llamafactory",
        "swanlab_mode": "cloud", "swanlab_workspace": None, "swanlab_run_name": None, "swanlab_api_key": None,
        "swanlab_logdir": None, "swanlab_lark_webhook_url": None, "swanlab_lark_secret": None,
    }),
    Group("There is no built-in profiler.", {
        "enable_torch_profiler": False, "profiler_output_dir": None, "profile_modules": None,
        "profiler_wait_steps": 1, "profiler_warmup_steps": 1, "profiler_active_steps": 1, "profiler_repeat": 1,
        "profiler_record_shapes": True, "profiler_profile_memory": True, "profiler_with_stack": True,
    }),
    Group("Nothing is uploaded. Downloads use `hf_hub_token`, `ms_hub_token` or your saved login.", {
        "push_to_hub": False, "hub_model_id": None, "hub_token": None, "hub_private_repo": False,
        "hub_strategy": "every_save", "hub_always_push": False, "hub_revision": None, "push_to_hub_model_id": None,
        "push_to_hub_organization": None, "push_to_hub_token": None, "use_auth_token": (True, False),
        "om_hub_token": None,
    }),
    Group("There is one generation engine, and `max_new_tokens` limits an answer.", {
        "max_length": 1024, "length_penalty": 1, "generation_max_length": None, "generation_config": None,
        "infer_backend": "huggingface", "vllm_maxlen": 4096,
        "vllm_gpu_util": 0.7, "vllm_enforce_eager": False, "vllm_max_lora_rank": 32, "vllm_config": None,
        "sglang_maxlen": 4096, "sglang_mem_fraction": 0.7, "sglang_tp_size": -1, "sglang_config": None,
        "sglang_lora_backend": "triton",
    }),
    Group("It belongs to the stage ppo.", {
        "reward_model": None,
        "reward_model_adapters": None, "reward_model_quantization_bit": None, "reward_model_type": "lora",
        "ppo_buffer_size": 1, "ppo_epochs": 4, "ppo_target": 6, "ppo_score_norm": False, "ppo_whiten_rewards": False,
    }),
    Group("The model goes on one device.", {
        "quantization_device_map": None,
    }),
    Group("An export is merged on the CPU, and is neither uploaded nor calibrated.", {
        "export_device": ("cpu", "auto"), "export_hub_model_id": None,
        "export_quantization_dataset": None, "export_quantization_nsamples": 128,
        "export_quantization_maxlen": 1024,
    }),
    Group("It belongs to another optimizer.", {
        "optim_args": None, "optim_target_modules": None, "galore_target": "all", "galore_rank": 16,
        "galore_update_interval": 200, "galore_scale": 2, "galore_proj_type": "std", "galore_layerwise": False,
        "apollo_target": "all", "apollo_rank": 16, "apollo_update_interval": 200, "apollo_scale": 32,
        "apollo_proj": "random", "apollo_proj_type": "std", "apollo_scale_type": "channel", "apollo_layerwise": False,
        "apollo_scale_front": False, "badam_mode": "layer", "badam_start_block": None,
        "badam_switch_mode": "ascending", "badam_switch_interval": 50, "badam_update_ratio": 0.05,
        "badam_mask_mode": "adjacent", "badam_verbose": 0,
    }),
    Group("It belongs to another back end: KTransformers, Megatron or HyperParallel.", {
        "kt_config": None, "kt_cpu_activation": None, "kt_weight_path": None, "kt_non_expert_weight_path": None,
        "kt_expert_checkpoint_path": None, "kt_use_lora_experts": False, "kt_lora_expert_num": None,
        "kt_lora_expert_intermediate_size": None, "kt_optimize_rule": None, "kt_maxlen": None,
        "kt_use_cuda_graph": True, "kt_mode": None, "kt_force_think": False, "cpu_infer": None, "chunk_size": None,
        "hyper_parallel_args": None, "hyper_parallel_cp_size": 1, "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1, "expert_model_parallel_size": 1, "context_parallel_size": 1,
        "virtual_pipeline_model_parallel_size": None, "sequence_parallel": False, "use_packed_sequences": False,
        "export_hf_on_finish": False, "use_distributed_optimizer": True, "overlap_param_gather": True,
        "overlap_grad_reduce": True, "mixed_precision": "bf16_mixed", "recompute_granularity": None,
        "recompute_method": None, "recompute_num_layers": None, "account_for_embedding_in_pipeline_split": False,
        "account_for_loss_in_pipeline_split": False, "bias_activation_fusion": False, "apply_rope_fusion": False,
        "masked_softmax_fusion": False, "cross_entropy_loss_fusion": False, "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": None, "calculate_per_token_loss": False, "megatron_pretrained_checkpoint": None,
        "extra_config": None,
    }),
    Group("It only adjusts a feature that is off or refused.", {
        "oft_rank": 0, "oft_block_size": 32, "oft_target": "all", "module_dropout": 0,
        "asft_alpha": 0.1, "eaft_alpha": 1,
    }),
    Group("The model decides it, or the result always is so.", {
        "visual_inputs": (True, False), "pissa_convert": (True, False),
    }),
    Group("The tool that had it ignored it, or read it from the model.", {
        "lora_weight_path": None, "num_hidden_layers": None, "compute_dtype": None,
    }),
)
# fmt: on
