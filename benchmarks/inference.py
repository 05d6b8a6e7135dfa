"""Predicts and serves one adapter with Tunewright and with LLaMA-Factory, on the same prompts.

    python benchmarks/inference.py --alpaca alpaca_en_demo.json

The adapter is trained first, on other rows than those that are asked. Every fourth prompt opens with an earlier
exchange, so that lengths are mixed. Both sides are greedy and compute in bf16.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import torch
from train import peer_python, timed
from workloads import MODEL

OURS = [sys.executable, "-m", "tunewright"]
TRAINING_ROWS, EARLIER_CHARACTERS = 160, 800


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--alpaca", type=Path, required=True, help="a JSON file of Alpaca rows")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--template", default="smollm2")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=64, help="max_new_tokens")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--peer-requests", type=int, help="send LLaMA-Factory's server only the first n prompts")
    runs = ["predict", "predict:8", "predict:16", "predict:32", "api", "api:1", "api:16"]
    hint = "ours, or after a colon LLaMA-Factory's batch size or MAX_CONCURRENT"
    parser.add_argument("--runs", nargs="*", default=runs, help=hint)
    parser.add_argument("--out", type=Path, default=Path("saves/benchmark-inference"))
    parser.add_argument("--llamafactory", help="the command that starts its Python; by default, installed in .peers/")
    return parser.parse_args()


def written(path: Path, content: object) -> str:
    path.write_text(json.dumps(content))  # which is YAML too
    return str(path)


def question(row: dict) -> str:
    return "\n".join(filter(None, (row["instruction"], row["input"])))


def prepare(options: argparse.Namespace) -> tuple[dict, list[dict]]:
    """The settings that name the tuned model, and the rows to ask it."""
    rows, out = json.loads(options.alpaca.read_bytes()), options.out
    out.mkdir(parents=True, exist_ok=True)
    written(out / "train.json", rows[-TRAINING_ROWS:])
    asked = [
        row | {"history": [] if number % 4 else [[question(earlier), earlier["output"][:EARLIER_CHARACTERS]]]}
        for number, (row, earlier) in enumerate(zip(rows[: options.rows], rows[options.rows :], strict=False))
    ]
    written(out / "test.json", asked)
    columns = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
    test = {"file_name": "test.json", "columns": columns}
    written(out / "dataset_info.json", {"train": {"file_name": "train.json"}, "test": test})
    model = {"model_name_or_path": options.model, "template": options.template}
    if not (out / "adapter" / "adapter_config.json").exists():
        training = {"dataset": "train", "dataset_dir": str(out), "num_train_epochs": 1, "learning_rate": 1e-3}
        recipe = written(out / "train.yaml", model | training | {"output_dir": str(out / "adapter")})
        subprocess.run([*OURS, "train", recipe], check=True)
    generation = {"do_sample": False, "max_new_tokens": options.tokens, "infer_dtype": "bfloat16"}
    return model | generation | {"adapter_name_or_path": str(out / "adapter")}, asked


def predict(program: list[str], model: dict, batch: int, folder: Path) -> str:
    job = {"stage": "sft", "do_predict": True, "predict_with_generate": True, "per_device_eval_batch_size": batch}
    job |= {"eval_dataset": "test", "dataset_dir": str(folder.parent), "output_dir": str(folder / "run")}
    job |= {"bf16": True, "use_cpu": not torch.cuda.is_available(), "report_to": "none"}
    seconds, peak = timed([*program, "train", written(folder / "recipe.yaml", model | job)], folder / "log.txt")
    results = json.loads((folder / "run" / "predict_results.json").read_bytes())
    inside, bleu = results["predict_runtime"], results["predict_bleu-4"]
    return f"{seconds:.1f} s in all, {inside:.1f} s predicting, {peak / 2**30:.1f} GiB, BLEU-4 {bleu:.1f}"


@contextmanager
def server(command: list[str], concurrency: str, log: Path) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"API_HOST": "127.0.0.1", "API_PORT": str(port), "API_VERBOSE": "0", "MAX_CONCURRENT": concurrency}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=3600)
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


def load(client: openai.OpenAI, rows: list[dict], options: argparse.Namespace) -> str:
    def ask(row: dict, tokens: int = options.tokens) -> int:
        turns = [*(text for exchange in row["history"] for text in exchange), question(row)]
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        return client.chat.completions.create(model="any", messages=messages, max_tokens=tokens).usage.completion_tokens

    ask(rows[0], 2)
    started = time.monotonic()
    with ThreadPoolExecutor(options.clients) as pool:
        tokens = sum(pool.map(ask, rows))
    seconds = time.monotonic() - started
    return f"{tokens / seconds:.1f} tokens/s, {len(rows)} requests in {seconds:.1f} s"


def peer(given: str | None) -> list[str]:
    python = peer_python("llamafactory", given, gpu=False)
    if not given:
        subprocess.run([*python, "-m", "pip", "install", "--quiet", "jieba", "nltk", "rouge-chinese"], check=True)
    return [*python, "-m", "llamafactory.cli"]


def main() -> None:
    options = arguments()
    model, rows = prepare(options)
    for run in options.runs:
        job, _, size = run.partition(":")
        (folder := options.out / run.replace(":", "-")).mkdir(exist_ok=True)
        program = peer(options.llamafactory) if size else OURS
        if job == "predict":
            result = predict(program, model, int(size or 1), folder)
        else:
            with server([*program, "api", written(folder / "recipe.yaml", model)], size, folder / "log.txt") as client:
                result = load(client, rows[: options.peer_requests] if size else rows, options)
        print(f"{'llamafactory' if size else 'tunewright':13} {run:12} {result}", flush=True)


if __name__ == "__main__":
    main()
