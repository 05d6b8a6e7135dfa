"""Which rows are used, and how they become tokens."""

import math
from typing import Literal, Self

from pydantic import model_validator

from tunewright.recipe.section import (
    CountOrFraction,
    Location,
    Locations,
    OptionalLimit,
    OptionalPath,
    Section,
    Weights,
    setting,
)


class DataSettings(Section):
    dataset: Locations = setting((), "Training data: names in `dataset_info.json`, or paths of files.")
    eval_dataset: Locations = setting((), "Evaluation data, named in the same way.")
    dataset_dir: Location = setting("data", "The folder that holds `dataset_info.json`.")
    media_dir: Location | None = setting(
        None, "The folder that images' and videos' paths start from. Unset: the data's."
    )
    max_samples: int | None = setting(None, "Use only the first n rows of each data set.", ge=1)
    val_size: CountOrFraction = setting(0.0, "Rows held out for evaluation: a count, or a fraction under 1.", ge=0)
    eval_on_each_dataset: bool = setting(False, "Report each evaluation set's loss separately.")
    mix_strategy: Literal["concat", "interleave_under", "interleave_over", "interleave_once"] = setting(
        "concat", "Join data sets, or interleave them until one ends, all have ended, or each row was used once."
    )
    interleave_probs: Weights = setting((), "Each data set's share when interleaving. Unset: they take turns.")
    streaming: bool = setting(False, "Read data as it is needed. Needs `max_steps`.")
    buffer_size: int = setting(16384, "Rows in the shuffle window when streaming.", ge=1)
    packing: bool | None = setting(None, "A sample is a full `cutoff_len` of rows. Unset: on for `stage: pt` only.")
    neat_packing: bool = setting(False, "Implies `packing`; packed conversations never see each other either way.")
    tokenized_path: OptionalPath = setting(None, "A folder in which to keep the tokenized data.")
    overwrite_cache: bool = setting(False, "Tokenize again even when a cached result matches.")
    preprocessing_num_workers: OptionalLimit = setting(None, "Most processes that prepare data. Unset: automatic.")

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.val_size and self.eval_dataset:
            raise ValueError("val_size and eval_dataset both give evaluation data; keep one")
        if self.streaming and 0 < self.val_size < 1:
            raise ValueError("with streaming the number of rows is unknown, so val_size must be a count")
        if shares := self.interleave_probs:
            if self.mix_strategy == "concat":
                raise ValueError("interleave_probs needs a mix_strategy that interleaves, such as interleave_under")
            if self.dataset and len(shares) != len(self.dataset):
                raise ValueError(f"interleave_probs has {len(shares)} values, and dataset has {len(self.dataset)}")
            if not math.isclose(sum(shares), 1, abs_tol=1e-6):
                raise ValueError(f"interleave_probs must add up to 1, not {sum(shares):g}")
        return self

    def idle_keys(self) -> list[str]:
        return [] if self.streaming else ["buffer_size"]


class EncodingSettings(Section):
    stage: Literal["pt", "sft", "dpo", "kto", "rm"] = setting(
        "sft", "Learn plain text, answers, pairs of answers, answers marked good or bad, or a reward from pairs."
    )
    template: str | None = setting(None, "Name of a chat template. Unset: the model's own.")
    cutoff_len: int = setting(2048, "Most tokens in a sample, prompt and answer together.", ge=2)
    train_on_prompt: bool = setting(False, "Put the loss on prompts as well as answers.")
    mask_history: bool = setting(False, "Put the loss on the last answer only.")
    default_system: str | None = setting(None, "System text for rows that have none.")
    enable_thinking: bool | None = setting(True, "Train reasoning (true), strip it (false), or follow each row (null).")
    preserve_thinking: bool = setting(False, "Keep the reasoning of earlier turns in the context.")
    image_max_pixels: int = setting(589824, "Larger images are scaled down to this area.", ge=1)
    image_min_pixels: int = setting(1024, "Smaller images are scaled up to this area.", ge=1)
    video_max_pixels: int = setting(65536, "Larger frames are scaled down to this area.", ge=1)
    video_min_pixels: int = setting(256, "Smaller frames are scaled up to this area.", ge=1)
    video_fps: float = setting(2.0, "Frames taken from each second of a video.", gt=0)
    video_maxlen: int = setting(128, "Most frames taken from a video.", ge=1)

    @model_validator(mode="after")
    def _check_masks(self) -> Self:
        if self.train_on_prompt and self.mask_history:
            raise ValueError("train_on_prompt and mask_history contradict each other; keep one")
        if self.stage != "sft" and (self.train_on_prompt or self.mask_history):
            raise ValueError(f"train_on_prompt and mask_history are for stage: sft, not {self.stage}")
        return self
