"""Two measurements on generated pictures of shapes.

    python benchmarks/vision.py speed    # against LLaMA-Factory, on a Qwen2-VL with random weights
    python benchmarks/vision.py learn    # SmolVLM learns made-up names for the shapes

LLaMA-Factory cannot train SmolVLM, hence the two models. Speed is measured as in train.py.
"""

import argparse
import json
import random
import shutil
from pathlib import Path

import torch
import transformers as hf
from PIL import Image, ImageDraw
from train import measure, report
from workloads import MODEL

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NAMES = {"circle": "Wug", "square": "Dax", "triangle": "Blick"}
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
PHOTO_SIZES = ((640, 480), (480, 640), (500, 375), (640, 427))
QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# The language model's width, feed-forward width, layers and heads; then the tower's width, layers and heads.
SHAPES = {"small": (512, 2944, 7, 4, 400, 8, 5), "2b": (1536, 8960, 28, 12, 1280, 32, 16)}


def draw(path: Path, size: tuple[int, int], shape: str, chance: random.Random) -> str:
    """Returns a description."""
    radius, colour = chance.randint(min(size) // 6, min(size) // 3), chance.choice(COLOURS)
    x, y = (chance.randint(radius, side - radius) for side in size)
    picture = Image.new("RGB", size, "white")
    if shape == "circle":
        ImageDraw.Draw(picture).circle((x, y), radius, colour)
    else:
        ImageDraw.Draw(picture).regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    picture.save(path)
    return f"A {colour} {shape} on a white ground, {2 * radius} pixels across, with its centre at ({x}, {y})."


def write_data(folder: Path, count: int, seed: int, describe: bool) -> list[dict]:
    folder.mkdir(parents=True, exist_ok=True)
    chance, rows = random.Random(seed), []
    for number in range(count):
        shape, path = list(NAMES)[number % len(NAMES)], folder.resolve() / f"{number}.jpg"
        description = draw(path, chance.choice(PHOTO_SIZES), shape, chance)
        question, answer = ("Describe it.", description) if describe else ("What is it called?", NAMES[shape])
        rows.append({"instruction": f"<image>{question}", "output": answer, "images": [str(path)]})
    (folder / "rows.json").write_text(json.dumps(rows))
    columns = {"prompt": "instruction", "query": None, "response": "output", "images": "images"}
    (folder / "dataset_info.json").write_text(json.dumps({"shapes": {"file_name": "rows.json", "columns": columns}}))
    return rows


def write_qwen(shape: str, folder: Path) -> None:
    """With SmolLM2's vocabulary, a third the size of Qwen's."""
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(list(QWEN_TOKENS.values()), special_tokens=True)
    hidden, intermediate, layers, heads, width, depth, tower_heads = SHAPES[shape]
    text = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    text |= {"num_attention_heads": heads, "num_key_value_heads": max(1, heads // 6), "vocab_size": len(tokenizer)}
    text |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    tower = {"embed_dim": width, "depth": depth, "num_heads": tower_heads, "hidden_size": hidden}
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    torch.manual_seed(0)
    config = hf.Qwen2VLConfig(text_config=text, vision_config=tower, **ids)
    hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    hf.Qwen2VLProcessor(hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()).save_pretrained(folder)


def base_recipe(model: Path, data: Path) -> dict:
    return {
        "model_name_or_path": str(model),
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_target": "all",
        "dataset": "shapes",
        "dataset_dir": str(data),
        "bf16": True,
        "use_cpu": not torch.cuda.device_count(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "overwrite_output_dir": True,
    }


def speed(options: argparse.Namespace) -> None:
    from tunewright.data import prepare_data
    from tunewright.recipe import read_recipe

    out, model = options.out, options.out / f"qwen2-vl-{options.shape}"
    if not model.exists():
        write_qwen(options.shape, model)
    write_data(out / "described", options.rows, seed=0, describe=True)
    batch, accumulation = map(int, options.batch.split("x"))
    recipe = base_recipe(model, out / "described") | {
        "template": "qwen2_vl",
        "image_max_pixels": 262144,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": 2,
        "learning_rate": 1e-4,
    }
    read = read_recipe(recipe)
    tokens = int(prepare_data(read.model, read.data, read.encoding, read.schedule).train.tokens.sum())
    for tower in options.towers:
        print(f"\nThe tower {tower}; {tokens:,} tokens in an epoch")
        options.out, recipe["freeze_vision_tower"] = out / tower, tower == "frozen"
        report({name: measure(name, recipe, tokens, options) for name in options.runs}, options.out)


def learn(options: argparse.Namespace) -> None:
    from huggingface_hub import snapshot_download
    from peft import PeftModel

    import tunewright

    # One tile for each picture. As published, the processor enlarges every picture to 13 tiles or more.
    folder, run = options.out / "smolvlm", options.out / "learned"
    shutil.copytree(snapshot_download(SMOLVLM, ignore_patterns=["onnx/*"]), folder, dirs_exist_ok=True)
    settings = folder / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"size": {"longest_edge": 512}}))
    write_data(options.out / "named", 160, seed=0, describe=False)
    unseen = write_data(options.out / "unseen", 18, seed=1, describe=False)
    schedule = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    tunewright.train(base_recipe(folder, options.out / "named"), output_dir=run, learning_rate=1e-3, **schedule)

    # Judged by stock transformers and PEFT, with the processor that the run saved.
    processor = hf.AutoProcessor.from_pretrained(run)
    model = PeftModel.from_pretrained(hf.AutoModelForImageTextToText.from_pretrained(folder), run)

    def is_right(row: dict) -> bool:
        parts = [{"type": "image", "path": row["images"][0]}, {"type": "text", "text": row["instruction"][7:]}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        answer = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(answer, skip_special_tokens=True).strip() == row["output"]

    with model.disable_adapter():
        print(f"Unseen pictures named right, before: {sum(map(is_right, unseen))} of {len(unseen)}")
    print(f"Unseen pictures named right, after: {sum(map(is_right, unseen))} of {len(unseen)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["speed", "learn"])
    parser.add_argument(
        "--shape", choices=SHAPES, default="small", help="2b is Qwen2-VL-2B's, and small a copy to scale"
    )
    parser.add_argument("--rows", type=int, default=12)
    parser.add_argument("--batch", default="1x4", help="batch size x accumulation")
    parser.add_argument("--towers", nargs="+", choices=["frozen", "trained"], default=["frozen", "trained"])
    parser.add_argument("--runs", nargs="+", default=["tunewright", "llamafactory", "llamafactory:tuned"])
    parser.add_argument("--llamafactory", help="the command that starts its Python; by default, installed in .peers/")
    parser.add_argument("--out", type=Path, default=Path("saves/benchmark-vision"))
    options = parser.parse_args()
    {"speed": speed, "learn": learn}[options.task](options)


if __name__ == "__main__":
    main()
