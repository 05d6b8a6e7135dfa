"""A tuned model, loaded and ready to answer."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from tunewright.data.conversation import Conversation
from tunewright.devices import DTYPES, Device
from tunewright.errors import DataError, RecipeError
from tunewright.inference.chat.chats import Chats, read_conversation
from tunewright.inference.chat.replies import Reply, ReplyReader
from tunewright.inference.chat.tool_calls import Tool
from tunewright.inference.generation.engine import Engine, Limits
from tunewright.inference.generation.request import Sampling
from tunewright.inference.generation.routing import fastest_runner
from tunewright.inference.weights import Weights, for_generation
from tunewright.models.measure import measure
from tunewright.models.reward import is_reward_model
from tunewright.models.weights.loading import skeleton_of
from tunewright.ops.kernels import Kernels
from tunewright.ops.twin_check import TwinCheck
from tunewright.planning.precision import choose_precision
from tunewright.recipe import Recipe

Messages = Sequence[Mapping[str, Any]]
# Past these a step takes longer in proportion, and nothing is gained.
HOST_ROWS, CARD_ROWS, HOST_PROMPT_TOKENS, CARD_PROMPT_TOKENS = 64, 256, 1024, 8192
CACHE_SHARE = 0.35  # of free memory; shelves have spare places, and growing one copies it
UNLIMITED_CONTEXT = 2**20


class TunedModel:
    """Messages and tools are in OpenAI's format. `options` are fields of `Sampling`, and override the recipe's."""

    def __init__(self, recipe: Recipe, device: Device, chats: Chats | None = None) -> None:
        self.chats = chats or Chats(recipe)
        self.sampling = Sampling.of(recipe.generation, samples_if_unset=True)
        weights, dtype = Weights(recipe, self.chats.encoder), inference_dtype(recipe, device)
        if is_reward_model(weights.config, weights.adapters):
            raise RecipeError(
                "This is a reward model, which scores answers and writes none.", "Use `tunewright predict` or `api`."
            )
        context = context_length(weights.config, recipe)
        runner = fastest_runner(weights.config, context)
        model = for_generation(weights.adapted(weights.base(dtype)), device, dtype)
        device.release_memory()
        limits = Limits(
            context,
            rows=HOST_ROWS if device.card.is_host else CARD_ROWS,
            prompt_tokens=HOST_PROMPT_TOKENS if device.card.is_host else CARD_PROMPT_TOKENS,
            cache_tokens=int(CACHE_SHARE * device.free_bytes() / (_cached_values(weights.config) * dtype.itemsize)),
        )
        new_runner = partial(runner, model, device, prompt_kernels(weights.config, device, dtype))
        self.engine = Engine(new_runner, self.chats.decode, self.chats.encoder.stop_token_ids, limits)

    def chat(self, messages: Messages | str, tools: Sequence[Tool] | None = None, **options: Any) -> Reply:
        """A string is one message from the user."""
        return self.chat_all([messages], tools, **options)[0]

    def chat_all(
        self, conversations: Sequence[Messages | str], tools: Sequence[Tool] | None = None, **options: Any
    ) -> list[Reply]:
        """The replies in order, generated as one batch."""
        if isinstance(conversations, str):
            raise DataError("chat_all takes a list of conversations.", "Give one alone to `chat`.")
        asked = [_conversation(messages, tools) for messages in conversations]
        replies = {number: reader.reply for number, reader, _ in self._answers(asked, options) if reader.reply}
        return [replies[number] for number in range(len(asked))]

    def stream(self, messages: Messages | str, **options: Any) -> Generator[str, None, None]:
        """The reply's text as it is written. Finish or close one stream before asking the model anything else."""
        yield from (text for _, _, text in self._answers([_conversation(messages, None)], options) if text)

    def complete(self, text: str, **options: Any) -> str:
        """Continues plain text, with no chat template."""
        return "".join(piece for _, _, piece in self._answers([text], options))

    def _answers(
        self, asked: Sequence[Conversation | str], options: Mapping[str, Any]
    ) -> Iterator[tuple[int, ReplyReader, str]]:
        sampling, readers = self.sampling.with_options(options), {}
        for number, row in self.engine.run(self.chats.request(each, sampling) for each in asked):
            if number not in readers:
                readers[number] = self.chats.reader(row, getattr(asked[number], "tools", None))
            yield number, readers[number], readers[number].read()


def inference_dtype(recipe: Recipe, device: Device) -> torch.dtype:
    """By default, the one that training would compute in. An FP8 run's result is an ordinary 16-bit adapter."""
    if recipe.generation.infer_dtype != "auto":
        return getattr(torch, recipe.generation.infer_dtype)
    return DTYPES[choose_precision(recipe.compute.without_fp8(), device.card)[0]]


def context_length(config: PreTrainedConfig, recipe: Recipe) -> int:
    text = config.get_text_config(decoder=True)
    positions = getattr(text, "max_position_embeddings", None) or UNLIMITED_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "yarn"):
        native = rope.get("original_max_position_embeddings") or positions
        positions = max(positions, int(native * (rope.get("factor") or 1)))
    return max(positions, recipe.encoding.cutoff_len) if rope and recipe.model.rope_scaling != "none" else positions


def _conversation(messages: Messages | str, tools: Sequence[Tool] | None) -> Conversation:
    return read_conversation([{"role": "user", "content": messages}] if isinstance(messages, str) else messages, tools)


def _cached_values(config: PreTrainedConfig) -> int:
    """Keys and values of one token, in all layers."""
    text = config.get_text_config(decoder=True)
    heads = getattr(text, "num_attention_heads", None) or 1
    width = getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or text.hidden_size // heads
    return int(2 * text.num_hidden_layers * (getattr(text, "num_key_value_heads", None) or heads) * width)


def prompt_kernels(config: PreTrainedConfig, device: Device, dtype: torch.dtype) -> Kernels:
    """The device's own attention reads prompts, once it has matched its plain twin."""
    if (fast := device.prompt_attention(dtype)) is None:
        return device.plain_kernels()
    check = TwinCheck(measure(skeleton_of(config)).widths, dtype, device.torch_device, device.probing)
    return check.admit(device.plain_kernels(), {"attention": fast})
