"""What is measured. Each row has a size for an 80 GB card and one for a small CPU, and the machine chooses."""

import os
from dataclasses import dataclass
from typing import Any

from benchmarks import corpora
from benchmarks.job import Job, batch
from benchmarks.learning import Naming
from benchmarks.training import FIRST_STEP, SAVING, LongestContext, LossCurves, PlannedMemory, Training
from benchmarks.usage import DataPreparation, Export, Prediction, Serving


@dataclass(frozen=True)
class Row:
    about: str
    target: str
    gpu: Job | None = None
    cpu: Job | None = None


# On a CPU, Tunewright compiles only runs far longer than these. This stands for the steady state of such a run.
COMPILED = {"torch_compile": True}
FP8 = {"precision": "fp8"}
FULL = {"finetuning_type": "full", "learning_rate": 1e-5}
QLORA = {"quantization_bit": 4}
DPO = {"stage": "dpo", "pref_beta": 0.1}
IMAGES = {"template": "qwen2_vl", "freeze_vision_tower": True, "image_max_pixels": 768 * 768}
CHECKPOINT = {"save_strategy": "epoch"}

# How peers are tuned.
KEPT = {"disable_gradient_checkpointing": True}
RECOMPUTED = {"gradient_checkpointing": True}
# On a CPU, LLaMA-Factory's plain attention beats torch's fused one by a fifth on short samples, and loses at 800
# tokens. Larger batches, grouping by length and neat_packing gain nothing there, and pure_bf16 is refused. Its plain
# `packing` restarts positions while samples still see each other, which ruins a pretrained model's loss.
SHORT_ON_CPU = KEPT | {"flash_attn": "disabled"}
LIGER = {"enable_liger_kernel": True}
PACKING = {"packing": True, "disable_shuffling": False}
AS_WRITTEN: dict[str, dict] = {"tunewright": {}, "llamafactory": {}}


def on_gpu(minutes: float, steps: int, settings: dict, tuning: dict, **more: Any) -> Training:
    """Contenders are in the order that the targets need them, as a row that runs out of time drops the last."""
    contenders = {
        "tunewright": {},
        "unsloth:tuned": tuning,
        "unsloth": {},
        "llamafactory": {},
        "llamafactory:tuned": tuning | LIGER,
    }
    defaults: dict[str, Any] = {"model": "qwen2-7b", "contenders": contenders}
    return Training(minutes=minutes, steps=steps, settings=settings, **defaults | more)


def on_cpu(minutes: float, steps: int, settings: dict, tuning: dict = SHORT_ON_CPU, **more: Any) -> Training:
    contenders = {"tunewright": {}, "tunewright:compiled": COMPILED, "llamafactory": {}, "llamafactory:tuned": tuning}
    defaults: dict[str, Any] = {"contenders": contenders, "optional": ("tunewright:compiled",)}
    return Training(minutes=minutes, steps=steps, settings=settings, **defaults | more)


def context(length: int) -> dict:
    return batch(1, 1) | {"cutoff_len": length}


def preparation(minutes: float, corpus: corpora.Corpus, rows: int) -> DataPreparation:
    workers = {"preprocessing_num_workers": min(16, len(os.sched_getaffinity(0)))}
    return DataPreparation(minutes=minutes, corpus=corpus, rows=rows, settings=workers, contenders=AS_WRITTEN)


def memory(minutes: float, jobs: dict[str, dict], **more: Any) -> PlannedMemory:
    contenders = {f"tunewright:{name}": changes for name, changes in jobs.items()}
    return PlannedMemory(minutes=minutes, steps=3, corpus=corpora.documents, contenders=contenders, **more)


PACKS = KEPT | PACKING | batch(4, 1)  # four rows of cutoff_len in a step
USUAL = "2x the faster peer as written, and never behind its tuned run"
BEST = "1.2x the best peer, tuned or not"
NO_TARGET = "none"
EVERY_TRAINER: dict[str, dict] = AS_WRITTEN | {"unsloth": {}}
BOTH_PRECISIONS = {"tunewright": {}, "tunewright:fp8": FP8}
SMALL, LIBRARY_LAYERS = {"model_name_or_path": "qwen2-0.5b"}, {"model_name_or_path": "gemma2-100m"}

ROWS = {
    "chat": Row(
        "Short chat, LoRA, batch 1 x 8",
        f"{USUAL}. On a CPU with native bf16, 2.75x tuned LLaMA-Factory",
        gpu=on_gpu(8, 24, batch(1, 8), PACKS, optional=("llamafactory:tuned",)),
        cpu=on_cpu(3.5, 8, batch(1, 8), optional=()),
    ),
    "chat-fp32": Row(
        "chat in fp32. Give --model an fp32 checkpoint, or the peer keeps its weights in bf16",
        USUAL,
        cpu=on_cpu(4, 8, batch(1, 8) | {"bf16": False}),
    ),
    "chat-8x2": Row(
        "Short chat, LoRA, batch 8 x 2",
        f"On a card, 1.3x tuned Unsloth. On a CPU, {USUAL}",
        gpu=on_gpu(8, 40, batch(8, 2), PACKS),
        cpu=on_cpu(2.5, 2, batch(8, 2), SHORT_ON_CPU | batch(1, 16)),
    ),
    "chat-0.5b": Row(
        "Short chat, LoRA, Qwen2-0.5B's shape",
        USUAL,
        gpu=on_gpu(6, 56, batch(8, 2), PACKS, model="qwen2-0.5b"),
        cpu=on_cpu(2.7, 5, batch(1, 4), model="qwen2-0.5b"),
    ),
    "qlora": Row(
        "Short chat, LoRA on 4-bit weights",
        USUAL,
        gpu=on_gpu(8, 32, batch(8, 2) | QLORA, PACKS, optional=("llamafactory:tuned",)),
        cpu=on_cpu(1.5, 5, batch(1, 4) | QLORA),
    ),
    "full": Row(
        "Short chat, every weight trained. On a card in pure bf16, as 7B with fp32 copies needs 122 GB",
        BEST,
        gpu=on_gpu(
            9, 24, batch(8, 2) | FULL | {"pure_bf16": True}, KEPT | PACKING | batch(1, 2), optional=("llamafactory",)
        ),
        cpu=on_cpu(1.5, 3, batch(1, 8) | FULL),
    ),
    "tools": Row(
        "Chinese conversations with tool calls, LoRA",
        USUAL,
        gpu=on_gpu(8, 19, batch(2, 4), PACKS, corpus=corpora.tool_calls),
        cpu=on_cpu(1.5, 3, batch(1, 2), KEPT, corpus=corpora.tool_calls),
    ),
    "system": Row(
        "Short chat behind a shared system prompt of 600 tokens, LoRA",
        f"On a card, 3.5x tuned Unsloth. On a CPU, {USUAL}",
        gpu=on_gpu(8, 12, batch(8, 2), PACKS, corpus=corpora.system_prompt),
        cpu=on_cpu(2, 2, batch(1, 4), KEPT, corpus=corpora.system_prompt),
    ),
    "8k": Row(
        "Samples of 8,192 tokens, LoRA",
        BEST,
        gpu=on_gpu(7, 12, context(8192), KEPT, corpus=corpora.documents),
        cpu=on_cpu(4.5, 1, context(8192), KEPT, corpus=corpora.documents),
    ),
    "32k": Row(
        "Samples of 32,768 tokens, LoRA. Every contender has to recompute",
        BEST,
        gpu=on_gpu(8, 4, context(32768), RECOMPUTED, corpus=corpora.documents, optional=("llamafactory",)),
    ),
    "images": Row(
        "A photograph in each sample, LoRA on Qwen2-VL with its tower frozen",
        USUAL,
        gpu=on_gpu(
            9,
            16,
            batch(4, 2) | IMAGES,
            KEPT | batch(8, 1) | {"dataloader_num_workers": 8},
            corpus=corpora.photos,
            model="qwen2-vl-7b",
            optional=("llamafactory:tuned",),
        ),
        cpu=on_cpu(1.5, 3, batch(1, 4) | IMAGES, KEPT, corpus=corpora.photos, model="qwen2-vl-100m"),
    ),
    "dpo": Row(
        "Preference pairs, LoRA, with the reference model's work",
        USUAL,
        gpu=on_gpu(8, 16, batch(1, 8) | DPO, KEPT | batch(4, 2), corpus=corpora.pairs),
        cpu=on_cpu(2, 3, batch(1, 2) | DPO, KEPT, corpus=corpora.pairs),
    ),
    "fp8": Row(
        "chat-8x2 with `precision: fp8`, which is never the default and changes the numbers",
        "1.7x tuned Unsloth, reaching for 2x",
        gpu=Training(
            minutes=6,
            model="qwen2-7b",
            steps=40,
            settings=batch(8, 2),
            contenders=BOTH_PRECISIONS | {"unsloth:tuned": PACKS},
        ),
    ),
    "fp8-loss": Row(
        "A pretrained model trained in bf16 and in FP8, which a CPU emulates",
        NO_TARGET,
        gpu=LossCurves(minutes=2, steps=40, settings=batch(8, 2), held_out=128, contenders=BOTH_PRECISIONS),
        cpu=LossCurves(minutes=3, steps=24, settings=batch(1, 4), held_out=48, contenders=BOTH_PRECISIONS),
    ),
    "24gb": Row(
        "chat-8x2 with all but 24 GiB of the card held by another process",
        "1.5x Unsloth as written",
        gpu=on_gpu(
            6, 40, batch(8, 2), RECOMPUTED | PACKING | batch(2, 1), cap_gib=24, optional=("llamafactory:tuned",)
        ),
    ),
    "24gb-context": Row(
        "The longest sample that trains in 24 GiB, LoRA",
        "at least Unsloth's",
        gpu=LongestContext(
            minutes=8,
            model="qwen2-7b",
            steps=1,
            settings=batch(1, 1),
            corpus=corpora.documents,
            lengths=tuple(1024 * size for size in (8, 12, 16, 24, 32, 48, 64)),
            cap_gib=24,
            contenders={"tunewright": {}, "unsloth": {}},
        ),
    ),
    "start-up": Row(
        "Launch to the first finished step, with warm caches",
        "At 7B, half the faster peer's time (2x)",
        gpu=on_gpu(6, 1, batch(8, 2), {}, headline=FIRST_STEP, warm=True, contenders=EVERY_TRAINER),
        cpu=on_cpu(1, 1, batch(1, 4), headline=FIRST_STEP, warm=True, contenders=AS_WRITTEN),
    ),
    "saving": Row(
        "A checkpoint with its optimizer, and then the result, of full tuning",
        NO_TARGET,
        gpu=on_gpu(
            3, 2, batch(1, 2) | FULL | CHECKPOINT, {}, headline=SAVING, contenders=AS_WRITTEN, model="qwen2-0.5b"
        ),
        cpu=on_cpu(0.7, 2, batch(1, 1) | FULL | CHECKPOINT, headline=SAVING, contenders=AS_WRITTEN),
    ),
    "data-en": Row(
        "Preparing English conversations",
        NO_TARGET,
        gpu=preparation(3, corpora.english, 500_000),
        cpu=preparation(1, corpora.english, 50_000),
    ),
    "data-zh": Row(
        "Preparing Chinese conversations",
        NO_TARGET,
        gpu=preparation(3, corpora.chinese, 200_000),
        cpu=preparation(1, corpora.chinese, 20_000),
    ),
    "predict": Row(
        "Greedy answers from an adapter, with scores",
        NO_TARGET,
        gpu=Prediction(
            minutes=6,
            model="qwen2-7b",
            prompts=256,
            settings={"max_new_tokens": 64},
            contenders=AS_WRITTEN | {"llamafactory:tuned": {"per_device_eval_batch_size": 64}},
        ),
        # Of the batch sizes from 4 to 64, LLaMA-Factory is fastest on a CPU at the recipe's 8.
        cpu=Prediction(minutes=1.3, prompts=64, settings={"max_new_tokens": 48}, contenders=AS_WRITTEN),
    ),
    "serve": Row(
        "An adapter behind OpenAI's protocol, asked by 16 clients",
        NO_TARGET,
        gpu=Serving(
            minutes=7,
            model="qwen2-7b",
            prompts=32,
            settings={"max_new_tokens": 64},
            contenders=AS_WRITTEN | {"llamafactory:tuned": {}},
        ),
        cpu=Serving(
            minutes=1.5, prompts=16, settings={"max_new_tokens": 48}, contenders=AS_WRITTEN | {"llamafactory:tuned": {}}
        ),
    ),
    "export": Row(
        "Merging an adapter into its model",
        NO_TARGET,
        gpu=Export(minutes=6, model="qwen2-7b", contenders=AS_WRITTEN),
        cpu=Export(minutes=1, model="qwen2-0.5b", contenders=AS_WRITTEN),
    ),
    "memory": Row(
        "The plan's peak against the allocator's on a card, or the resident set's on a CPU",
        NO_TARGET,
        gpu=memory(
            7,
            {
                "lora": {},
                "lora-8k": context(8192),
                "lora-32k": context(32768),
                "qlora": QLORA,
                "full": FULL | {"pure_bf16": True},
                "lora-0.5b": SMALL,
                "full-0.5b": SMALL | FULL,
            },
            model="qwen2-7b",
            settings=batch(8, 1) | {"cutoff_len": 512},
        ),
        cpu=memory(
            5,
            {
                "lora": {},
                "lora-2k": context(2048),
                "lora-2k-recomputed": context(2048) | RECOMPUTED,
                "full": FULL,
                "lora-fp32": {"precision": "fp32"},
                "lora-0.5b": SMALL,
                "qlora-0.5b": SMALL | QLORA,
                "freeze-0.5b": SMALL | {"finetuning_type": "freeze"},
                "lora-gemma2": LIBRARY_LAYERS,
                "full-gemma2": LIBRARY_LAYERS | FULL,
                "full-replicated": FULL | {"sharding": "none"},
                "full-zero3": FULL | {"sharding": "zero3"},
            },
            settings=batch(2, 1) | {"cutoff_len": 512},
        ),
    ),
    "images-learn": Row(
        "SmolVLM learns made-up names for circles, squares and triangles",
        NO_TARGET,
        cpu=Naming(
            minutes=5,
            model="HuggingFaceTB/SmolVLM-256M-Instruct",
            pictures=160,
            settings=batch(4, 1) | {"learning_rate": 1e-3},
            contenders={"tunewright": {}},
        ),
    ),
}
