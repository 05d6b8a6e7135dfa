"""Rows that train: speed and loss, the longest context, and the plan's accuracy."""

import json
import shutil
from bisect import bisect_left
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import corpora
from benchmarks.figures import Column, Figures, Step, is_tuned, loss_verdict, steady_rate, trainer_of
from benchmarks.job import FINISH, GIB, PEAK, Job, lora_recipe, rows_of
from benchmarks.launching import OURS, Bench, OutOfMemory
from benchmarks.peer import NO_LABEL

RATE = Column("tokens_per_second", "Tokens/s", "{:,.0f}", more_is_better=True)
FIRST_STEP = Column("first_step_seconds", "Launch to first step", "{:.1f} s")
SAVING = Column("saving_seconds", "Saving", "{:.2f} s")  # from the last step's end to the last file written
TOKENS = Column("tokens", "Tokens", "{:,}")  # as each trainer counts them, which shows that none dropped any
LOSS = Column("loss_matches", "Loss matches", "{}")
# A contender that changes one of these takes other samples in each step.
REGROUPING = {"packing", "neat_packing", "disable_shuffling"}


@dataclass(frozen=True, kw_only=True)
class Training(Job):
    """One epoch, in file order."""

    steps: int
    corpus: corpora.Corpus = corpora.chat
    held_out: int = 0  # rows to evaluate on afterwards
    headline: Column = RATE
    warm: bool = False  # report a second launch, which finds the caches that the first one left

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(dict.fromkeys([self.headline, RATE, PEAK, FIRST_STEP, FINISH, SAVING, TOKENS, LOSS]))

    @property
    def samples_per_step(self) -> int:
        return self.settings["per_device_train_batch_size"] * self.settings["gradient_accumulation_steps"]

    def base_recipe(self, data: Path, run: Path, gpu: bool) -> dict:
        return lora_recipe(data, run, gpu) | ({"eval_dataset": "test", "do_eval": True} if self.held_out else {})

    def prepare(self, bench: Bench) -> None:
        """Also writes the tokens, for Unsloth to train on and for counting labels."""
        folder = bench.place("tokenizing")
        recipe = replace(self, contenders={"tokenizing": {}}).recipe_on(bench, "tokenizing")
        splits = {"train": rows_of(self.corpus, bench, self.steps * self.samples_per_step, recipe["cutoff_len"])}
        if self.held_out:
            splits["test"] = rows_of(corpora.held_out, bench, self.held_out)
        corpora.write(bench.data, **splits)
        bench.run([*bench.command(OURS, "data", recipe, folder), "--dump", str(bench.data / "tokens.jsonl")], folder)

    def measure(self, bench: Bench, contender: str) -> Figures:
        if self.warm:
            self.train(bench, contender)
        return self.train(bench, contender)

    def train(self, bench: Bench, contender: str, **variables: Any) -> Figures:
        folder, trainer = bench.place(contender), trainer_of(contender)
        command, run = bench.command(trainer, "train", self.recipe_on(bench, contender), folder), folder / "run"
        try:
            finished = bench.run(command, folder, **variables)
            record = self._our_record(run, bench.data) if trainer == OURS else _read(folder / "steps.json")
            written = max(path.stat().st_mtime for path in run.rglob("*"))
        finally:
            shutil.rmtree(run, ignore_errors=True)  # a full model is large
        steps = [Step(**step) for step in record["steps"]]
        tokens = sum(step.tokens for step in steps)
        # Tunewright runs DPO's reference model before the first step. The peers run it inside each one.
        before = record.get("reference_seconds", 0) / tokens
        skipped = 1 / 2 if bench.gpu else 1 / 4  # on a card, kernels are still being compiled after step 1
        return {
            RATE.key: 1 / (1 / steady_rate(record["started"], steps, skipped) + before),
            PEAK.key: (record["card_bytes"] if bench.gpu else finished.peak_bytes) / GIB,
            FIRST_STEP.key: steps[0].end - finished.launched,
            FINISH.key: finished.seconds,
            SAVING.key: written - steps[-1].end,
            TOKENS.key: tokens,
            "steps": [step._replace(end=step.end - finished.launched) for step in steps],
            "results": record.get("results", {}),
        }

    def _our_record(self, run: Path, data: Path) -> dict:
        """What peer.py records of a peer, from the files that any run of ours leaves."""
        entries, results = _read(run / "trainer_state.json")["log_history"], _read(run / "all_results.json")
        # Entries count seconds from the first step's start, and the log is dated by its last entry.
        started = (run / "trainer_log.jsonl").stat().st_mtime - entries[-1]["elapsed_seconds"]
        labels, steps, seen = self._labels_by_step(data), [], 0
        for entry, count in zip((entry for entry in entries if "loss" in entry), labels, strict=True):
            end, tokens = started + entry["elapsed_seconds"], entry["num_input_tokens_seen"] - seen
            steps.append({"end": end, "tokens": tokens, "labels": count, "loss": entry["loss"]})
            seen += tokens
        return {
            "started": started,
            "steps": steps,
            "card_bytes": results["peak_memory_bytes"],
            "reference_seconds": max(0, results["train_runtime"] - entries[-1]["elapsed_seconds"]),
            "results": results,
        }

    def _labels_by_step(self, data: Path) -> list[int]:
        labels = [0] * self.steps
        for number, sequence in enumerate(map(json.loads, (data / "tokens.jsonl").read_bytes().splitlines())):
            step = sequence.get("sample", number) // self.samples_per_step
            labels[step] += sum(label != NO_LABEL for label in sequence["labels"])
        return labels

    def compare(self, results: dict[str, Figures]) -> None:
        """Losses are held against those of the first run of ours that finished."""
        curves = {name: figures["steps"] for name, figures in results.items() if "steps" in figures}
        first = next((name for name in curves if trainer_of(name) == OURS), None)
        if first is None:
            return
        for name in curves.keys() - {first}:
            regroups = is_tuned(name) and bool(REGROUPING & self.contenders[name].keys())
            results[name][LOSS.key] = loss_verdict(curves[first], curves[name], same_steps=not regroups)


@dataclass(frozen=True, kw_only=True)
class LossCurves(Training):
    @property
    def columns(self) -> tuple[Column, ...]:
        return Column("held_out_loss", "Held-out loss", "{:.4f}"), LOSS, Column("curve", "Loss at each step", "{}")

    def measure(self, bench: Bench, contender: str) -> Figures:
        figures = self.train(bench, contender)
        curve = " ".join(f"{step.loss:.3f}" for step in figures["steps"])
        return figures | {"held_out_loss": figures["results"]["eval_loss"], "curve": curve}


@dataclass(frozen=True, kw_only=True)
class LongestContext(Training):
    """Bisects `lengths`, so seven of them take three launches."""

    lengths: tuple[int, ...]

    @property
    def columns(self) -> tuple[Column, ...]:
        return Column("longest", "Longest context", "{:,}", more_is_better=True), RATE, PEAK

    def prepare(self, bench: Bench) -> None:
        """Each length writes its own data."""

    def measure(self, bench: Bench, contender: str) -> Figures:
        fitted: dict[int, Figures] = {}

        def overflows(length: int) -> bool:
            attempt = replace(self, settings=self.settings | {"cutoff_len": length})
            Training.prepare(attempt, bench)
            try:
                fitted[length] = attempt.train(bench, contender)
            except OutOfMemory:
                return True
            return False

        bisect_left(self.lengths, True, key=overflows)
        if not fitted:
            raise OutOfMemory(f"out of memory at {self.lengths[0]:,}")
        return fitted[max(fitted)] | {"longest": max(fitted)}

    def compare(self, results: dict[str, Figures]) -> None:
        """Runs of different lengths have no loss in common."""


@dataclass(frozen=True, kw_only=True)
class PlannedMemory(Training):
    """Its contenders are all ours: jobs that differ in model, length or method. Those that shard have two ranks."""

    @property
    def columns(self) -> tuple[Column, ...]:
        planned, measured = Column("planned", "Planned GiB", "{:.2f}"), Column("measured", "Measured GiB", "{:.2f}")
        return Column("accuracy", "Planned / measured", "{:.2f}"), planned, measured

    def prepare(self, bench: Bench) -> None:
        """Each job writes its own data."""

    def measure(self, bench: Bench, contender: str) -> Figures:
        changes = dict(self.contenders[contender])
        model, ranks = changes.pop("model_name_or_path", self.model), 2 if "sharding" in changes else 1
        job = replace(self, model=model, settings=self.settings | changes, contenders={contender: {}})
        Training.prepare(job, bench)
        if ranks > 1:  # which share the same samples between them
            share = {"per_device_train_batch_size": job.settings["per_device_train_batch_size"] // ranks}
            job = replace(job, contenders={contender: share})
        results = job.train(bench, contender, NPROC_PER_NODE=str(ranks))["results"]
        planned, measured = results["planned_memory_bytes"] / GIB, results["peak_memory_bytes"] / GIB
        return {"accuracy": planned / measured, "planned": planned, "measured": measured}

    def compare(self, results: dict[str, Figures]) -> None:
        """Different jobs have no loss in common."""


def _read(path: Path) -> dict:
    return json.loads(path.read_bytes())
