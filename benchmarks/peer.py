"""Runs in a peer's own environment, and imports nothing of ours: peer.py llamafactory|unsloth|prepare RECIPE

The recipe has LLaMA-Factory's keys. A training run leaves `steps.json` beside it.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NO_LABEL = -100


def count(batch: Any) -> tuple[int, int]:
    """Real tokens and labels. The mask of a packed row may cover its padding, so a row ends at its last label."""
    labelled = batch["labels"] != NO_LABEL if "labels" in batch else batch["completion_mask"] != 0
    real = labelled.flip(-1).cumsum(-1).flip(-1) > 0
    mask = batch.get("attention_mask")
    if mask is not None and mask.shape == real.shape:
        real &= mask != 0
    return int(real.sum()), int(labelled.sum())


class CountedLoader:
    """Counts batches while they are still on the host, so that counting never waits for the card."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.counts: list[tuple[int, int]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            self.counts.append(count(batch))
            yield batch


def recorder(report: Path) -> Any:
    import torch
    from transformers import TrainerCallback

    class Recorder(TrainerCallback):
        def on_train_begin(self, *_: Any, train_dataloader: Any, **__: Any) -> None:
            self.batches = train_dataloader.base_dataloader = CountedLoader(train_dataloader.base_dataloader)
            self.started = time.time()
            self.ends: list[float] = []

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.ends.append(time.time())

        def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
            steps, size = [], args.gradient_accumulation_steps
            for number, (end, loss) in enumerate(zip(self.ends, losses, strict=True)):
                tokens, labels = map(sum, zip(*self.batches.counts[number * size :][:size], strict=True))
                steps.append({"end": end, "tokens": tokens, "labels": labels, "loss": loss})
            peak = torch.cuda.max_memory_allocated()
            report.write_text(json.dumps({"started": self.started, "steps": steps, "card_bytes": peak}))

    return Recorder()


def prepare(recipe: dict, _: Path) -> None:
    """All that LLaMA-Factory does to its data before it loads a model."""
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer

    model, data, training, *_ = get_train_args(recipe)
    parts = load_tokenizer(model)
    template = get_template_and_fix_tokenizer(parts["tokenizer"], data)
    get_dataset(template, model, data, training, stage="sft", **parts)


def llamafactory(recipe: dict, report: Path) -> None:
    from llamafactory.train.tuner import run_exp

    run_exp(recipe, [recorder(report)])


def unsloth(recipe: dict, report: Path) -> None:
    """Unsloth reads no recipes, so this is the script that its user would write for one."""
    model, processor = _unsloth_model(recipe)  # first, as it must patch the other libraries while they load
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
    from unsloth.trainer import UnslothVisionDataCollator

    settings = {key: value for key, value in recipe.items() if key in SFTConfig.__dataclass_fields__}
    settings |= {
        "max_length": recipe["cutoff_len"],
        "train_sampling_strategy": "sequential" if recipe["disable_shuffling"] else "random",
        "gradient_checkpointing": not recipe.get("disable_gradient_checkpointing"),
    }
    parts = {"model": model, "processing_class": processor, "callbacks": [recorder(report)]}
    data = Path(recipe["dataset_dir"])
    sequences = [_to_last_label(json.loads(line)) for line in (data / "tokens.jsonl").read_text().splitlines()]
    if recipe["stage"] == "dpo":
        pairs = [_pair(*pair, processor) for pair in zip(sequences[::2], sequences[1::2], strict=True)]
        config = DPOConfig(**settings, beta=recipe["pref_beta"])
        trainer = DPOTrainer(**parts, args=config, train_dataset=Dataset.from_list(pairs))
    elif "freeze_vision_tower" in recipe:
        collator = UnslothVisionDataCollator(
            model,
            processor,
            resize="max",  # leaves the picture's size to the processor, as the other trainers do
            train_on_responses_only=True,
            instruction_part="<|im_start|>user\n",
            response_part="<|im_start|>assistant\n",
            padding_free=not settings["gradient_checkpointing"],  # for the tuned run
        )
        config = SFTConfig(**settings, remove_unused_columns=False, dataset_kwargs={"skip_prepare_dataset": True})
        chats = [_picture_chat(row) for row in json.loads((data / "train.json").read_bytes())]
        trainer = SFTTrainer(**parts, args=config, train_dataset=chats, data_collator=collator)
    else:
        trainer = SFTTrainer(**parts, args=SFTConfig(**settings), train_dataset=Dataset.from_list(sequences))
    trainer.train()
    trainer.save_model()


def _unsloth_model(recipe: dict) -> tuple[Any, Any]:
    from unsloth import FastLanguageModel, FastVisionModel

    sees, full = "freeze_vision_tower" in recipe, recipe["finetuning_type"] == "full"
    loader = FastVisionModel if sees else FastLanguageModel
    # "unsloth", its default, also moves activations to the host. True recomputes and leaves them on the card.
    recomputation = recipe.get("gradient_checkpointing", "unsloth")
    if recipe.get("disable_gradient_checkpointing"):
        recomputation = False
    model, processor = loader.from_pretrained(
        recipe["model_name_or_path"],
        use_exact_model_name=True,
        max_seq_length=recipe["cutoff_len"],
        load_in_4bit=recipe.get("quantization_bit") == 4,
        full_finetuning=full,
        use_gradient_checkpointing=recomputation,
    )
    if not full:
        adapter = {"r": recipe["lora_rank"], "lora_alpha": 2 * recipe["lora_rank"]}
        if sees:
            adapter["finetune_vision_layers"] = not recipe["freeze_vision_tower"]
        if recomputation is True:
            adapter["checkpoint_skip_layers"] = "auto"  # after step 1, it stops recomputing as many layers as fit
        model = loader.get_peft_model(model, use_gradient_checkpointing=recomputation, **adapter)
    return model, processor


def _to_last_label(sequence: dict) -> dict:
    """Without the newline after the last answer: TRL would put a second end token after it in a pair."""
    end = 1 + max(index for index, label in enumerate(sequence["labels"]) if label != NO_LABEL)
    return {key: sequence[key][:end] for key in ("input_ids", "labels")}


def _pair(chosen: dict, rejected: dict, tokenizer: Any) -> dict[str, str]:
    """TRL's DPO takes text, not tokens."""
    start = next(index for index, label in enumerate(chosen["labels"]) if label != NO_LABEL)
    parts = {
        "prompt": chosen["input_ids"][:start],
        "chosen": chosen["input_ids"][start:],
        "rejected": rejected["input_ids"][start:],
    }
    return {name: tokenizer.decode(ids) for name, ids in parts.items()}


def _picture_chat(row: dict) -> dict:
    system, question, answer = (
        {"type": "text", "text": turn["value"].removeprefix("<image>")} for turn in row["conversations"]
    )
    picture = {"type": "image", "image": row["images"][0]}
    contents = {"system": [system], "user": [picture, question], "assistant": [answer]}
    return {"messages": [{"role": role, "content": content} for role, content in contents.items()]}


if __name__ == "__main__":
    task, path = sys.argv[1], Path(sys.argv[2])
    run = {"llamafactory": llamafactory, "unsloth": unsloth, "prepare": prepare}[task]
    run(json.loads(path.read_bytes()), path.with_name("steps.json"))
