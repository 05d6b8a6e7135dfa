"""Fine-tuning as a textbook would write it: stock transformers and PEFT, one sample at a time."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder, adapter=None, dtype=torch.float32, attention="eager"):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def write_random_adapter(folder, destination, **options):
    """B is random: at its usual zero, A has no gradient and a fault in it would not show."""
    model = load(folder)
    targets = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 12, "target_modules": sorted(targets - {"lm_head"}), "task_type": "CAUSAL_LM"}
    model = get_peft_model(model, LoraConfig(**settings | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(destination)
    return destination


def encode(folder, conversations):
    """(ids, labels) by the model's own template, with the loss on each answer and its end token."""
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def tokens(messages, prompt=False):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, return_dict=False)

    samples = []
    for messages in conversations:
        ids = tokens(messages)
        labels = [-100] * len(ids)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                start, end = len(tokens(messages[:turn], prompt=True)), len(tokens(messages[: turn + 1]))
                labels[start:end] = ids[start:end]
        samples.append((ids, labels))
    return samples


def mean_loss(model, samples, autocast=None, backward_scale=None):
    """The mean over all labelled tokens. With `backward_scale`, its scaled gradient is accumulated too."""
    count = sum(label != -100 for _, labels in samples for label in labels[1:])
    total = 0.0
    for ids, labels in samples:
        ids, labels = (torch.tensor(row, device=model.device) for row in (ids, labels))
        with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
            logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits.float(), labels[1:], reduction="sum") / count
        if backward_scale:
            (loss * backward_scale).backward()
        total += loss.item()
    return total


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def gradients(model, scale=1.0):
    return {name: parameter.grad.float().cpu() / scale for name, parameter in trainable(model).items()}


def train(model, steps, rates, epsilon=1e-8, decay=0.0, clip=1.0):
    """AdamW over `steps`, each a list of samples. Returns the loss and the unclipped gradient norm of each."""
    parameters = list(trainable(model).values())
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == decays], "weight_decay": decay * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, eps=epsilon)
    log = []
    for samples, rate in zip(steps, rates, strict=True):
        loss = mean_loss(model.train(), samples, backward_scale=1)
        log.append((loss, torch.nn.utils.clip_grad_norm_(parameters, clip).item()))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return log


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same(actual, expected, tolerance=1e-4):
    """Relative, tensor by tensor."""
    assert actual.keys() == expected.keys()
    errors = {
        name: error(actual[name], expected[name]) for name in expected if expected[name].any() or actual[name].any()
    }
    assert errors
    assert {name: value for name, value in errors.items() if not value <= tolerance} == {}
