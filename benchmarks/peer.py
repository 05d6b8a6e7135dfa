"""Runs in a peer's own environment: peer.py llamafactory|unsloth RECIPE as-written|tuned

Tuned is packing on and recomputation off, plus Liger for LLaMA-Factory on a GPU. Packing changes the samples per step,
so a tuned run is no longer the user's recipe.
"""

import json
import sys
import time
from pathlib import Path


def llamafactory(recipe: dict, tuned: bool, make_clock) -> None:
    from llamafactory.train.tuner import run_exp

    tuning = {"packing": True, "disable_gradient_checkpointing": True, "enable_liger_kernel": not recipe["use_cpu"]}
    run_exp(recipe | (tuning | {"logging_steps": 1} if tuned else {}), [make_clock()])


def unsloth(recipe: dict, tuned: bool, make_clock) -> None:
    from unsloth import FastLanguageModel  # noqa: I001 (it must patch the others as they load)
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    recomputation = {"use_gradient_checkpointing": False} if tuned else {}
    model, tokenizer = FastLanguageModel.from_pretrained(
        recipe["model_name_or_path"], max_seq_length=recipe["cutoff_len"], load_in_4bit=False, **recomputation
    )
    rank = recipe["lora_rank"]
    model = FastLanguageModel.get_peft_model(model, r=rank, lora_alpha=2 * rank, **recomputation)
    shared = {key: value for key, value in recipe.items() if key in SFTConfig.__dataclass_fields__}
    tuning = {"packing": True, "gradient_checkpointing": False} if tuned else {}
    SFTTrainer(
        model=model,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(json.loads(Path(recipe["dataset_dir"], "tokens.json").read_text())),
        args=SFTConfig(**shared | tuning, max_length=recipe["cutoff_len"]),
        callbacks=[make_clock()],
    ).train()
    model.save_pretrained(recipe["output_dir"])


def clock(report: Path):
    import torch
    from transformers import TrainerCallback

    epoch_ends = []

    class Clock(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            epoch_ends.append(time.monotonic())

        def on_train_end(self, args, state, control, **_):
            report.write_text(json.dumps([state.log_history, epoch_ends, torch.cuda.max_memory_allocated()]))

    return Clock()


if __name__ == "__main__":
    peer, path, mode = sys.argv[1:]
    train = {"llamafactory": llamafactory, "unsloth": unsloth}[peer]
    train(json.loads(Path(path).read_text()), mode == "tuned", lambda: clock(Path(path).with_name("measured.json")))
