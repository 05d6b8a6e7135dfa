"""Whether a real vision-language model learns from pictures: it is taught made-up names for three shapes."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks import corpora
from benchmarks.figures import Column, Figures
from benchmarks.job import Job, lora_recipe
from benchmarks.launching import OURS, Bench, apart

NAMES = {"circle": "Wug", "square": "Dax", "triangle": "Blick"}
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "What is it called?"
UNSEEN = 18


@dataclass(frozen=True, kw_only=True)
class Naming(Job):
    pictures: int

    @property
    def columns(self) -> tuple[Column, ...]:
        form = f"{{}} of {UNSEEN}"
        return Column("after", "Unseen pictures named right", form), Column("before", "Before training", form)

    def base_recipe(self, data: Path, run: Path, gpu: bool) -> dict:
        own_template = {"model_name_or_path": str(data / "model"), "template": None}
        return lora_recipe(data, run, gpu) | own_template

    def prepare(self, bench: Bench) -> None:
        # One tile for each picture. As published, SmolVLM's processor enlarges every picture to 13 tiles or more.
        shutil.copytree(bench.model(self.model), bench.data / "model", ignore=shutil.ignore_patterns("onnx"))
        settings = bench.data / "model/preprocessor_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"size": {"longest_edge": 512}}))
        chance = random.Random(0)
        rows = [_drawn(bench.data / f"{number}.jpg", number, chance) for number in range(self.pictures + UNSEEN)]
        corpora.write(bench.data, train=rows[UNSEEN:], test=rows[:UNSEEN])

    def measure(self, bench: Bench, contender: str) -> Figures:
        folder = bench.place(contender)
        bench.run(bench.command(OURS, "train", self.recipe_on(bench, contender), folder), folder)
        return apart(_judged, bench.data, folder / "run")


def _drawn(path: Path, number: int, chance: random.Random) -> dict:
    from PIL import Image, ImageDraw

    shape, size = list(NAMES)[number % len(NAMES)], chance.choice(corpora.PHOTO_SIZES)
    radius, colour = chance.randint(min(size) // 6, min(size) // 3), chance.choice(COLOURS)
    x, y = (chance.randint(radius, side - radius) for side in size)
    picture = Image.new("RGB", size, "white")
    if shape == "circle":
        ImageDraw.Draw(picture).circle((x, y), radius, colour)
    else:
        ImageDraw.Draw(picture).regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    picture.save(path)
    turns = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": NAMES[shape]}]
    return {"conversations": turns, "images": [str(path)]}


def _judged(data: Path, run: Path) -> Figures:
    """By stock transformers and PEFT, with the processor that the run saved."""
    import transformers as hf
    from peft import PeftModel

    processor = hf.AutoProcessor.from_pretrained(run)
    model = PeftModel.from_pretrained(hf.AutoModelForImageTextToText.from_pretrained(data / "model"), run)

    def is_right(row: dict) -> bool:
        parts = [{"type": "image", "path": row["images"][0]}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        answer = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(answer, skip_special_tokens=True).strip() == row["conversations"][-1]["value"]

    unseen = json.loads((data / "test.json").read_bytes())
    with model.disable_adapter():
        before = sum(map(is_right, unseen))
    return {"before": before, "after": sum(map(is_right, unseen))}
