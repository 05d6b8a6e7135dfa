"""The papers' formulas, one answer at a time, on stock transformers."""

import json
import random

import torch
from peft import PeftModel
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests import tiny


def rows(count=8, seed=0):
    """Each serves as a pair and, by its chosen answer and its label, as a row for KTO."""
    chance = random.Random(seed)
    return [
        {
            "prompt": [*messages[:-2], {"role": "user", "content": f"{messages[-2]['content']} {index}"}],
            "chosen": messages[-1:],
            "rejected": [{"role": "assistant", "content": "no " + " ".join(chance.choices(tiny.WORDS, k=index % 4))}],
            "completion": messages[-1:],
            "label": index % 3 > 0,
        }
        for index, messages in enumerate(tiny.conversations(count, seed))
    ]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def tokenized(folder, records):
    """Each row's prompt, both answers and another row's answer, as lists of ids, with its label."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    result = []
    for row in records:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        whole = {
            side: tokenizer.apply_chat_template(row["prompt"] + row[side], return_dict=False)
            for side in ("chosen", "rejected")
        }
        result.append({"prompt": prompt, "label": row["label"]} | {k: ids[len(prompt) :] for k, ids in whole.items()})
    return [row | {"mismatched": result[index - 1]["chosen"]} for index, row in enumerate(result)]


def log_prob(model, row, side):
    ids = torch.tensor([row["prompt"] + row[side]])
    logits = model.eval()(input_ids=ids, use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[-len(row[side]) :].sum()


def ratio(model, reference, row, side):
    with torch.no_grad():
        before = log_prob(reference, row, side)
    return log_prob(model, row, side) - before


def dpo(model, reference, step, pref_loss="sigmoid", pref_beta=0.1, pref_ftx=0, dpo_label_smoothing=0, simpo_gamma=0.5):
    losses, beta, flipped = [], pref_beta, dpo_label_smoothing
    for row in step:
        sizes = len(row["chosen"]), len(row["rejected"])
        won, lost = (log_prob(model, row, side) / len(row[side]) for side in ("chosen", "rejected"))
        if pref_loss == "orpo":
            odds = [mean.exp() / (1 - mean.exp()) for mean in (won, lost)]
            loss = -won - beta * logsigmoid((odds[0] / odds[1]).log())
        elif pref_loss == "simpo":
            loss = -logsigmoid(beta * won - beta * lost - simpo_gamma)
        else:
            up, down = (ratio(model, reference, row, side) for side in ("chosen", "rejected"))
            loss = {
                "sigmoid": -(1 - flipped) * logsigmoid(beta * (up - down)) - flipped * logsigmoid(beta * (down - up)),
                "hinge": torch.relu(1 - beta * (up - down)),
                "ipo": (up / sizes[0] - down / sizes[1] - 1 / (2 * beta)) ** 2,
            }[pref_loss]
        losses.append(loss - pref_ftx * won)
    return torch.stack(losses).mean()


def divergence(model, reference, step):
    with torch.no_grad():
        return torch.stack([ratio(model, reference, row, "mismatched") for row in step]).mean().clamp(min=0)


def kto(model, reference, step, pref_beta=0.1, pref_ftx=0, kto_chosen_weight=1, kto_rejected_weight=1):
    losses, baseline = [], divergence(model, reference, step)
    for row in step:
        reward = ratio(model, reference, row, "chosen")
        if row["label"]:
            supervised = -log_prob(model, row, "chosen") / len(row["chosen"])
            losses.append(
                kto_chosen_weight * (1 - torch.sigmoid(pref_beta * (reward - baseline))) + pref_ftx * supervised
            )
        else:
            losses.append(kto_rejected_weight * (1 - torch.sigmoid(pref_beta * (baseline - reward))))
    return torch.stack(losses).mean()


def classifier(folder, adapter=None):
    options = {"num_labels": 1} if adapter else {}
    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager", **options)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def reward(model, row, side):
    return model.eval()(input_ids=torch.tensor([row["prompt"] + row[side]]), use_cache=False).logits[0, 0]


def rm(model, step):
    return torch.stack([-logsigmoid(reward(model, r, "chosen") - reward(model, r, "rejected")) for r in step]).mean()
