"""`tunewright predict`: answers the evaluation data, and scores the answers."""

import gc
import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from tunewright.errors import RecipeError
from tunewright.hub import model_folder
from tunewright.inference.chat.chats import Chats
from tunewright.inference.generation.request import Sampling
from tunewright.inference.model import TunedModel, context_length, inference_dtype
from tunewright.inference.prediction.journal import Answer, Journal
from tunewright.inference.prediction.metrics import score
from tunewright.inference.prediction.questions import Question, read_questions, read_rows
from tunewright.inference.rewards import RewardModel
from tunewright.inference.weights import Weights
from tunewright.recipe import Recipe
from tunewright.training.evaluation import windows_over
from tunewright.training.run_folder import RunFolder, add_results, require_usable
from tunewright.workflows.blueprint import working_device
from tunewright.workflows.tuned_model import scores_answers
from tunewright.workflows.tuned_recipe import before_tuning

logger = logging.getLogger(__name__)

PREDICTIONS, JOURNAL = "generated_predictions.jsonl", "generated_predictions.partial.jsonl"
TOO_LONG = "prompt_too_long"
Progress = Callable[[int, int], None]  # answers finished, and wanted
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class PredictResult:
    file: Path  # generated_predictions.jsonl
    rows: Rows  # its content
    metrics: dict[str, float]  # the content of predict_results.json


def predict(recipe: Recipe, compare: bool = False, progress: Progress | None = None) -> PredictResult:
    """Takes a recipe from `read_tuned_recipe`. With `compare`, the model that training began with answers too."""
    path = recipe.output.output_dir
    if path is None:
        raise RecipeError("output_dir is missing.", "Give a folder for the predictions.")
    require_usable(path)
    judges = scores_answers(recipe)
    if judges and compare:
        raise RecipeError("--compare: the model that a reward model began as gives no rewards.", "Leave it out.")
    if judges:
        rows, metrics = _judge(recipe, path, progress)
    else:
        rows, metrics = _generate(recipe, path, compare, progress)
    add_results(path, "predict", metrics)
    return PredictResult(path / PREDICTIONS, rows, metrics)


def _generate(recipe: Recipe, path: Path, compare: bool, progress: Progress | None) -> tuple[Rows, dict[str, float]]:
    models = {"": recipe}  # by the prefix of their fields
    if compare:
        models["base_"] = before_tuning(recipe)
    questions, chats = read_questions(recipe), Chats(recipe)
    rows = [
        {"prompt": chats.decode(prompt.ids.tolist(), False), "label": _text(chats, reference, recipe)}
        for prompt, reference in questions
    ]
    metrics: dict[str, float] = {}
    folder = RunFolder(path)
    with folder.locked(), folder.writing():
        folder.own(JOURNAL)
        for turn, (prefix, model) in enumerate(models.items()):

            def advanced(done: int, before: int = turn * len(questions)) -> None:
                if progress:
                    progress(before + done, len(models) * len(questions))

            if turn:
                gc.collect()  # one model's weights leave before the next one's come
            answers, speed = _answer(model, chats, questions, path / JOURNAL, advanced)
            for row, answer in zip(rows, answers, strict=True):
                row |= {f"{prefix}predict": answer.text, f"{prefix}finish_reason": answer.finish_reason}
            figures = score([answer.text for answer in answers], [row["label"] for row in rows]) | speed
            figures["stopped"] = 100 * sum(answer.finish_reason == "stop" for answer in answers) / len(answers)
            metrics |= {f"predict_{prefix}{name}": round(value, 4) for name, value in figures.items()}
        _write(folder, rows)
        folder.remove([JOURNAL])
    return rows, metrics


def _judge(recipe: Recipe, path: Path, progress: Progress | None) -> tuple[Rows, dict[str, float]]:
    """A reward for both answers of each pair, cut as in training."""
    pairs = read_rows(recipe, recipe.encoding.model_copy(update={"stage": "rm"}))
    folder = RunFolder(path)
    with folder.locked(), folder.writing():
        model = RewardModel(recipe, working_device(recipe.compute.use_cpu), sorted(pairs.media_kinds))
        rows: Rows = []
        for window in windows_over(pairs, 1):
            rewards = model.rewards([sequence for index in window for sequence in pairs[index]])
            rows += [{"chosen": won, "rejected": lost} for won, lost in zip(rewards[::2], rewards[1::2], strict=True)]
            if progress:
                progress(len(rows), len(pairs))
        _write(folder, rows)
    return rows, {"predict_accuracy": sum(row["chosen"] > row["rejected"] for row in rows) / len(rows)}


def _write(folder: RunFolder, rows: Rows) -> None:
    with folder.staged() as staging, (staging / PREDICTIONS).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _answer(
    recipe: Recipe, chats: Chats, questions: Sequence[Question], file: Path, advanced: Callable[[int], None]
) -> tuple[list[Answer], dict[str, float]]:
    """The answers in order, and how fast those were made that the journal did not have."""
    device, weights = working_device(recipe.compute.use_cpu), Weights(recipe, chats.encoder)
    sampling = Sampling.of(recipe.generation, samples_if_unset=False)
    settings = sampling, recipe.schedule.seed, recipe.model, recipe.encoding, inference_dtype(recipe, device)
    journal = Journal(file, _job(settings, [model_folder(recipe.model, weights=True), *weights.adapters], questions))
    if journal.answers:
        logger.info("Continuing from %d answers of an interrupted job.", len(journal.answers))

    context = context_length(weights.config, recipe)
    if too_long := [number for number, question in enumerate(questions) if len(question.prompt) >= context]:
        problem = "%d prompts do not fit the model's %d positions, the first in row %d. They count as empty answers."
        logger.warning(problem, len(too_long), context, too_long[0] + 1)
        journal.answers |= dict.fromkeys(too_long, Answer("", TOO_LONG, 0))
    # Longest first: neighbours in the batch are then alike, and a lack of memory shows at once.
    due = sorted(set(range(len(questions))) - journal.answers.keys(), key=lambda n: -len(questions[n].prompt))
    speed = {}
    if due:
        engine, started = TunedModel(recipe, device, chats).engine, time.monotonic()
        seeded = (replace(sampling, seed=(recipe.schedule.seed << 32) + number) for number in due)
        advanced(len(journal.answers))
        for index, row in engine.run(map(chats.request_for, (questions[number].prompt for number in due), seeded)):
            if row.finish_reason:
                journal.add(due[index], Answer(row.text.removeprefix(chats.gap), row.finish_reason, len(row.tokens)))
                advanced(len(journal.answers))
        seconds, tokens = time.monotonic() - started, sum(journal.answers[number].tokens for number in due)
        speed = {"runtime": seconds, "samples_per_second": len(due) / seconds, "tokens_per_second": tokens / seconds}
    return [journal.answers[number] for number in range(len(questions))], speed


def _text(chats: Chats, tokens: list[int], recipe: Recipe) -> str:
    return chats.decode(tokens, recipe.generation.skip_special_tokens).removeprefix(chats.gap)


def _job(settings: object, folders: Sequence[Path], questions: Sequence[Question]) -> str:
    """A hash of all that decides the answers."""
    files = sorted(file for folder in folders for file in folder.iterdir() if file.suffix in (".safetensors", ".bin"))
    digest = xxhash.xxh3_64(repr([settings, [(str(file), file.stat().st_mtime_ns) for file in files]]).encode())
    for question in questions:
        digest.update(question.prompt.identities().tobytes() + b"\n")
    return digest.hexdigest()
