"""ShareGPT rows, made from a copy of LLaMA-Factory's public data folder."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.models import PRETRAINED, folder_of

# The rows before these were in view while Tunewright was being made fast.
FIRST_CHAT, FIRST_PAIR = 96, 24
SYSTEM_PROMPT_TOKENS = 600
CHARACTERS_PER_TOKEN = 5  # at most, in English prose
LONGEST_PAIR = 4000  # characters. Each trainer cuts a pair in its own way, so none may reach cutoff_len
PHOTO_SIZES = ((640, 480), (480, 640), (500, 375), (640, 427))


@dataclass(frozen=True)
class Order:
    """What a corpus is asked for."""

    public: Path
    folder: Path
    count: int
    length: int  # the recipe's cutoff_len

    def read(self, name: str) -> list[dict]:
        return json.loads((self.public / f"{name}.json").read_bytes())

    def prose(self) -> str:
        lines = (self.public / "c4_demo.jsonl").read_bytes().splitlines()
        return "\n\n".join(json.loads(line)["text"] for line in lines)


Corpus = Callable[[Order], list[dict]]


def write(folder: Path, **splits: list[dict]) -> None:
    """Each split becomes a data set of that name."""
    folder.mkdir(parents=True, exist_ok=True)
    registry = {}
    for name, rows in splits.items():
        (folder / f"{name}.json").write_text(json.dumps(rows, ensure_ascii=False), encoding="utf-8")
        columns = {"messages": "conversations"} | {key: key for key in rows[0] if key != "conversations"}
        entry = {"file_name": f"{name}.json", "formatting": "sharegpt", "columns": columns}
        registry[name] = entry | {"ranking": "chosen" in columns}
    (folder / "dataset_info.json").write_text(json.dumps(registry))


def conversation(*texts: str, system: str = "You are a helpful assistant.") -> dict:
    turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]
    return {"conversations": [{"from": "system", "value": system}, *turns]}


def _exchanges(order: Order) -> list[tuple[str, str]]:
    rows = order.read("alpaca_en_demo")[FIRST_CHAT:]
    return [("\n".join(filter(None, [row["instruction"], row["input"]])), row["output"]) for row in rows]


def chat(order: Order) -> list[dict]:
    return [conversation(*exchange) for exchange in _exchanges(order)[: order.count]]


def held_out(order: Order) -> list[dict]:
    """From the file's other end. Every fourth opens with an earlier exchange, so that prompts have mixed lengths."""
    exchanges, rows = _exchanges(order)[::-1], []
    for number, exchange in enumerate(exchanges[: order.count]):
        earlier = () if number % 4 else exchanges[order.count + number // 4]
        rows.append(conversation(*earlier, *exchange))
    return rows


def system_prompt(order: Order) -> list[dict]:
    tokenizer = Tokenizer.from_file(str(folder_of(PRETRAINED) / "tokenizer.json"))
    text = order.prose()[: SYSTEM_PROMPT_TOKENS * CHARACTERS_PER_TOKEN * 2]
    prompt = tokenizer.decode(tokenizer.encode(text).ids[:SYSTEM_PROMPT_TOKENS])
    return [conversation(*exchange, system=prompt) for exchange in _exchanges(order)[: order.count]]


def tool_calls(order: Order) -> list[dict]:
    rows = order.read("glaive_toolcall_zh_demo")
    calling = [row for row in rows if any(turn["from"] == "function_call" for turn in row["conversations"])]
    return calling[: order.count]


def documents(order: Order) -> list[dict]:
    """Each is longer than cutoff_len, and so fills it."""
    prose, size = order.prose(), order.length * CHARACTERS_PER_TOKEN
    starts = (number * size % len(prose) for number in range(order.count))
    return [conversation("Write at length.", (prose[start:] + prose)[:size]) for start in starts]


def pairs(order: Order) -> list[dict]:
    rows = order.read("dpo_en_demo")[FIRST_PAIR:]
    return [row for row in rows if len(json.dumps(row)) < LONGEST_PAIR][: order.count]


def photos(order: Order) -> list[dict]:
    """The folder has three photographs, so each row gets a crop of its own, at a size usual for a photograph."""
    from PIL import Image

    sources = [Image.open(path).convert("RGB") for path in sorted(order.public.glob("mllm_demo_data/*.jpg"))]
    chance, rows = random.Random(0), []
    for number, (question, answer) in enumerate(_exchanges(order)[: order.count]):
        source, path = chance.choice(sources), order.folder / f"{number}.jpg"
        box = (chance.uniform(0, source.width / 3), chance.uniform(0, source.height / 3), *source.size)
        source.resize(chance.choice(PHOTO_SIZES), box=box).save(path)
        rows.append(conversation(f"<image>{question}", answer[:300]) | {"images": [str(path)]})
    return rows


def english(order: Order) -> list[dict]:
    return _spliced(order.prose(), order.count, piece=150, pieces=3)


def chinese(order: Order) -> list[dict]:
    turns = (turn["value"] for row in order.read("glaive_toolcall_zh_demo") for turn in row["conversations"])
    return _spliced("".join(re.findall("[一-鿿，。？！]+", "".join(turns))), order.count, piece=6, pieces=30)


def _spliced(text: str, count: int, piece: int, pieces: int) -> list[dict]:
    """Any number of rows from a little real text, by joining pieces that start anywhere.

    Each joint makes a new word: one in 25 in English, and most clauses in Chinese. Repeating whole rows instead would
    flatter any trainer that remembers how it tokenized a word.
    """
    chance = random.Random(0)

    def passage(most: int) -> str:
        starts = [chance.randrange(len(text) - piece) for _ in range(chance.randint(1, most))]
        return "".join(text[start : start + piece] for start in starts)

    def turns() -> list[str]:
        return [passage(most) for _ in range(chance.randint(1, 3)) for most in (pieces // 3, pieces)]

    return [conversation(*turns()) for _ in range(count)]
