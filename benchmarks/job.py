"""What every row of the table can do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import corpora
from benchmarks.figures import Column, Figures
from benchmarks.launching import Bench
from benchmarks.models import PRETRAINED

GIB = 2**30
PEAK = Column("peak_gib", "Peak GiB", "{:.2f}")
FINISH = Column("finish_seconds", "Launch to finish", "{:.1f} s")


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """One row at one size."""

    minutes: float  # an estimate, for the default contenders
    # Each contender's changes to the recipe. Its name is a trainer, then after a colon anything but "as written".
    contenders: Mapping[str, dict]
    optional: tuple[str, ...] = ()  # contenders that run only when asked for
    model: str = PRETRAINED
    settings: dict = field(default_factory=dict)
    cap_gib: int | None = None

    @property
    @abstractmethod
    def columns(self) -> tuple[Column, ...]:
        """The headline first."""

    @abstractmethod
    def base_recipe(self, data: Path, run: Path, gpu: bool) -> dict: ...

    @abstractmethod
    def prepare(self, bench: Bench) -> None:
        """Writes the data, before anything is timed."""

    @abstractmethod
    def measure(self, bench: Bench, contender: str) -> Figures: ...

    def compare(self, results: dict[str, Figures]) -> None:
        """Adds the figures that take more than one contender."""
        return

    def recipe(self, contender: str, model: Path, data: Path, run: Path, gpu: bool) -> dict:
        common = {"model_name_or_path": str(model), "template": "chatml"}
        return common | self.base_recipe(data, run, gpu) | self.settings | self.contenders[contender]

    def recipe_on(self, bench: Bench, contender: str) -> dict:
        return self.recipe(contender, bench.model(self.model), bench.data, bench.place(contender) / "run", bench.gpu)


def rows_of(corpus: corpora.Corpus, bench: Bench, count: int, length: int = 0) -> list[dict]:
    bench.data.mkdir(parents=True, exist_ok=True)
    return corpus(corpora.Order(bench.public, bench.data, count, length))


def lora_recipe(data: Path, run: Path, gpu: bool) -> dict:
    """It names every setting whose default differs among the trainers and changes what is learned."""
    return {
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_rank": 8,
        "lora_target": "all",
        "dataset": "train",
        "dataset_dir": str(data),
        "cutoff_len": 2048,
        "disable_shuffling": True,
        "num_train_epochs": 1,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "linear",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "bf16": True,
        "use_cpu": not gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "output_dir": str(run),
    }


def batch(size: int, accumulation: int) -> dict:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
