"""Fine-tunes a small model with the ordinary command, and shows its answers before and after."""

import json
import subprocess
import sys
from logging import ERROR, getLogger
from pathlib import Path

from orders import TRAINING, UNSEEN, orders

RECIPE = Path(__file__).with_name("recipe.yaml")
DATA, RUN = Path("saves/demo-data/orders.jsonl"), Path("saves/demo")


def compare(rows: list[dict[str, str]]) -> None:
    """With stock PEFT and transformers, as any user of the adapter would."""
    getLogger("bitsandbytes").setLevel(ERROR)
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer, logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    tokenizer = AutoTokenizer.from_pretrained(RUN, padding_side="left")
    model = AutoPeftModelForCausalLM.from_pretrained(RUN, dtype=torch.float32)
    chats = [[{"role": "user", "content": f"{row['instruction']}\n{row['input']}"}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def answers() -> list[str]:
        tokens = model.generate(**prompts, max_new_tokens=40, do_sample=False)[:, prompts["input_ids"].shape[1] :]
        return [" ".join(text.split()) for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    with model.disable_adapter():
        before = answers()
    after = answers()
    for row, old, new in list(zip(rows, before, after, strict=True))[:3]:
        print(f"\nmessage  {row['input']}\nbefore   {old}\nafter    {new}")
    right = [sum(answer == row["output"] for answer, row in zip(side, rows, strict=True)) for side in (before, after)]
    print(f"\nExactly right on {len(rows)} unseen messages: {right[0]} before, {right[1]} after.")


if __name__ == "__main__":
    DATA.parent.mkdir(parents=True, exist_ok=True)
    DATA.write_text("".join(json.dumps(row) + "\n" for row in orders(1232, **TRAINING)), encoding="utf-8")
    if failed := subprocess.run([sys.executable, "-m", "tunewright", "train", RECIPE, *sys.argv[1:]]).returncode:
        sys.exit(failed)
    compare(orders(12, **UNSEEN))
