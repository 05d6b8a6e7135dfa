"""Tiny vision-language models with their real processors, pictures to show them, and the stock way to train them."""

import json
from pathlib import Path

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image

from tests import tiny

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
OTHER_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
QWEN_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# As LLaVA's: it takes only parts, and puts a message's images before its text.
HOISTING_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + ': ' }}"
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant: ' }}{% endif %}"
)
QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
FAMILIES = (*QWEN, "idefics3", "llava")
FPS = 4


def _qwen(family):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(t) for name, t in zip(names, QWEN_TOKENS, strict=True)}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    tower = {"depth": 3, "num_heads": 2, "patch_size": 8, "initializer_range": 0.1}
    later = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
    tower |= {
        "qwen2_vl": {"embed_dim": 32, "hidden_size": 64},
        "qwen2_5_vl": later | {"window_size": 32, "fullatt_block_indexes": [1], "tokens_per_second": 4},
        "qwen3_vl": later | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    }[family]
    config = hf.AutoConfig.for_model(
        family, text_config=tiny.SIZES | {"rope_parameters": rope}, vision_config=tower, **ids
    )
    sizes = {"patch_size": 8, "size": {"shortest_edge": 256, "longest_edge": 10**6}}
    videos = hf.Qwen3VLVideoProcessor if family == "qwen3_vl" else hf.Qwen2VLVideoProcessor
    processor = hf.PROCESSOR_MAPPING[type(config)](
        hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos(**sizes), chat_template=QWEN_TEMPLATE
    )
    return config, processor


def _other(family):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(OTHER_TOKENS, special_tokens=True)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    parts = {
        "text_config": tiny.SIZES | {"model_type": "llama"},
        "vision_config": tower | {"image_size": 32, "patch_size": 8, "initializer_range": 0.1},
    }
    image = tokenizer.convert_tokens_to_ids("<image>")
    if family == "llava":
        images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
        processor = hf.LlavaProcessor(
            images, tokenizer, 8, "default", chat_template=HOISTING_TEMPLATE, num_additional_image_tokens=1
        )
        return hf.LlavaConfig(**parts, image_token_index=image), processor
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    template = QWEN_TEMPLATE.replace("<|vision_start|><|{{ part.type }}_pad|><|vision_end|>", "<image>")
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    return hf.Idefics3Config(**parts, image_token_id=image, scale_factor=2, pad_token_id=0), processor


def write_model(family, folder):
    config, processor = (_qwen if family in QWEN else _other)(family)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load(folder):
    return hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write_video(path, frames, codec="ffv1", pixel_format="bgr0"):
    """By default with no loss."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=FPS)
        (stream.cctx.width, stream.cctx.height), stream.cctx.pix_fmt = frames[0].size, pixel_format
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def write_media(folder):
    for seed, (name, size) in enumerate({"a": (64, 32), "b": (64, 32), "c": (48, 80)}.items()):
        noise(*size, seed).save(folder / f"{name}.png")
    write_video(folder / "v.mkv", [noise(64, 32, 10 + seed) for seed in range(8)])


def chat(*turns, **columns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)], **columns}


def mixed_rows(family):
    """The first two share an image, and the third has their tokens and another image of the same size."""
    rows = [
        chat("See <image> and say", "red oak", images=["a.png"]),
        chat("See <image> and count", "seven", images=["a.png"]),
        chat("See <image> and say", "red lamps", images=["b.png"]),
        chat("<image><image>Compare", "quiet", "And <image>?", "河 42", images=["c.png", "a.png", "b.png"]),
        chat("No picture here", "naïve sails"),
    ]
    clip = [chat("<video> then <image> why", "under", images=["c.png"], videos=["v.mkv"])]
    return rows + clip * (family in QWEN)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def stock_inputs(processor, row, folder, prompt=False):
    """A row of `mixed_rows` as the processor's documentation prepares one, with labels on the answers."""
    media = {}
    if row.get("images"):
        media["images"] = [[Image.open(folder / name) for name in row["images"]]]
    if row.get("videos"):
        taken = [0, 2, 4, 7]  # two seconds at two frames each, from the first to the last
        frames = np.stack([noise(64, 32, 10 + seed) for seed in taken])
        metadata = {"total_num_frames": 8, "fps": FPS, "frames_indices": taken}
        media |= {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}

    def parts(text):
        pieces = text.replace("<image>", "|image|").replace("<video>", "|video|").split("|")
        return [{"type": p} if p in ("image", "video") else {"type": "text", "text": p} for p in pieces if p]

    messages = [{**message, "content": parts(message["content"])} for message in row["messages"]]
    text = processor.apply_chat_template(messages[:-1] if prompt else messages, add_generation_prompt=prompt)
    inputs = processor(text=[text], return_tensors="pt", **media)
    if not prompt:
        ids = inputs["input_ids"][0]
        ends = (ids == processor.tokenizer.eos_token_id).nonzero()[:, 0]
        inputs["labels"] = torch.full_like(ids, -100)[None]
        for message, end in zip(row["messages"], ends, strict=True):
            if message["role"] == "assistant":
                answer = slice(end - len(message["content"].encode()), end + 1)  # a token is a byte
                inputs["labels"][0, answer] = ids[answer]
    return inputs


def stock_loss(model, processor, rows, folder):
    """The mean over all labels, with its gradient accumulated, one row at a time."""
    batches = [stock_inputs(processor, row, folder) for row in rows]
    counts = [int((inputs["labels"] != -100).sum()) for inputs in batches]
    loss = sum(model(**inputs).loss * count for inputs, count in zip(batches, counts, strict=True)) / sum(counts)
    loss.backward()
    return loss.item()


def gradients(model):
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
