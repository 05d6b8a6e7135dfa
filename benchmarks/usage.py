"""Rows for the work around training: preparing data, and predicting with, serving and exporting an adapter."""

import json
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import openai

from benchmarks import corpora
from benchmarks.figures import Column, Figures, trainer_of
from benchmarks.job import FINISH, GIB, PEAK, Job, batch, lora_recipe, rows_of
from benchmarks.launching import OURS, Bench, Failure, failure

ROLES = {"system": "system", "human": "user", "gpt": "assistant"}
CLIENTS = 16
ADAPTER_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class DataPreparation(Job):
    """From launch to exit, on every core: with an empty cache, and then again."""

    corpus: corpora.Corpus
    rows: int

    @property
    def columns(self) -> tuple[Column, ...]:
        return FINISH, Column("cached_seconds", "Again, cached", "{:.1f} s"), PEAK

    def base_recipe(self, data: Path, run: Path, gpu: bool) -> dict:
        return lora_recipe(data, run, gpu)

    def prepare(self, bench: Bench) -> None:
        corpora.write(bench.data, train=rows_of(self.corpus, bench, self.rows))

    def measure(self, bench: Bench, contender: str) -> Figures:
        folder = bench.place(contender)
        command = bench.command(trainer_of(contender), "data", self.recipe_on(bench, contender), folder)
        cold, cached = (bench.run(command, folder, workers=True) for _ in range(2))
        return {FINISH.key: cold.seconds, "cached_seconds": cached.seconds, PEAK.key: cold.peak_bytes / GIB}


@dataclass(frozen=True, kw_only=True)
class WithAdapter(Job):
    """Every contender gets the same adapter, which Tunewright trains first on other rows than those that are asked."""

    prompts: int = 1

    def base_recipe(self, data: Path, run: Path, gpu: bool) -> dict:
        return {"adapter_name_or_path": str(data / "adapter"), "infer_dtype": "bfloat16", "do_sample": False}

    def prepare(self, bench: Bench) -> None:
        train, test = rows_of(corpora.chat, bench, ADAPTER_ROWS), rows_of(corpora.held_out, bench, self.prompts)
        corpora.write(bench.data, train=train, test=test)
        recipe: dict = {"model_name_or_path": str(bench.model(self.model)), "template": "chatml"}
        recipe |= lora_recipe(bench.data, bench.data / "adapter", bench.gpu) | batch(1, 4) | {"cutoff_len": 128}
        folder = bench.place("adapter")
        bench.run(bench.command(OURS, "train", recipe, folder), folder)


@dataclass(frozen=True, kw_only=True)
class Prediction(WithAdapter):
    @property
    def columns(self) -> tuple[Column, ...]:
        host = Column(PEAK.key, "Peak GiB of host memory", PEAK.form)
        return FINISH, Column("predict_runtime", "Predicting", "{:.1f} s"), host, Column("predict_bleu-4", "BLEU-4")

    def base_recipe(self, data: Path, run: Path, gpu: bool) -> dict:
        return super().base_recipe(data, run, gpu) | {
            "stage": "sft",
            "do_predict": True,
            "predict_with_generate": True,
            "eval_dataset": "test",
            "dataset_dir": str(data),
            "per_device_eval_batch_size": 8,
            "bf16": True,
            "use_cpu": not gpu,
            "report_to": "none",
            "output_dir": str(run),
        }

    def measure(self, bench: Bench, contender: str) -> Figures:
        folder = bench.place(contender)
        command = bench.command(trainer_of(contender), "train", self.recipe_on(bench, contender), folder)
        finished = bench.run(command, folder)
        results = json.loads((folder / "run/predict_results.json").read_bytes())
        return results | {FINISH.key: finished.seconds, PEAK.key: finished.peak_bytes / GIB}


@dataclass(frozen=True, kw_only=True)
class Export(WithAdapter):
    @property
    def columns(self) -> tuple[Column, ...]:
        return FINISH, PEAK

    def base_recipe(self, data: Path, run: Path, gpu: bool) -> dict:
        return {"adapter_name_or_path": str(data / "adapter"), "export_dir": str(run)}

    def measure(self, bench: Bench, contender: str) -> Figures:
        folder = bench.place(contender)
        command = bench.command(trainer_of(contender), "export", self.recipe_on(bench, contender), folder)
        finished = bench.run(command, folder)
        shutil.rmtree(folder / "run")
        return {FINISH.key: finished.seconds, PEAK.key: finished.peak_bytes / GIB}


@dataclass(frozen=True, kw_only=True)
class Serving(WithAdapter):
    """Sixteen clients at once. LLaMA-Factory answers one at a time unless a variable, not a recipe, says otherwise."""

    @property
    def columns(self) -> tuple[Column, ...]:
        rate = Column("tokens_per_second", "Tokens/s", more_is_better=True)
        return rate, Column("ready_seconds", "Launch to first answer", "{:.1f} s")

    def measure(self, bench: Bench, contender: str) -> Figures:
        folder, recipe = bench.place(contender), self.recipe_on(bench, contender)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        variables = {"API_HOST": "127.0.0.1", "API_PORT": str(port), "API_VERBOSE": "0"}
        if contender.endswith(":tuned"):
            variables["MAX_CONCURRENT"] = str(CLIENTS)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

        def ask(row: dict, tokens: int = recipe["max_new_tokens"]) -> int:
            messages: list = [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in row["conversations"]]
            try:
                usage = client.chat.completions.create(model="any", messages=messages[:-1], max_tokens=tokens).usage
            except openai.APIError as error:
                raise Failure(f"failed: {type(error).__name__}") from error
            assert usage
            return usage.completion_tokens

        rows, launched = json.loads((bench.data / "test.json").read_bytes()), time.monotonic()
        with bench.started(bench.command(trainer_of(contender), "api", recipe, folder), folder, **variables) as server:
            _wait_for(server, client, folder)
            ask(rows[0], 2)
            ready = time.monotonic()
            with ThreadPoolExecutor(CLIENTS) as clients:
                tokens = sum(clients.map(ask, rows))
            return {"tokens_per_second": tokens / (time.monotonic() - ready), "ready_seconds": ready - launched}


def _wait_for(server: subprocess.Popen, client: openai.OpenAI, folder: Path) -> None:
    while server.poll() is None:
        with suppress(openai.APIConnectionError):
            client.models.list()
            return
        time.sleep(0.2)
    raise failure(server.returncode, folder)
