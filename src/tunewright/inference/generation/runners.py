"""Three ways to run a model on rows that come and go, from the fastest to the one that suits any model.

Each runs the model's own forward. `start` reads new rows' prompts, and `advance` feeds every row its latest token.
Both return logits [row, vocabulary].
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from tunewright.data.sample import TokenSequence
from tunewright.devices import Device
from tunewright.inference.generation.request import Generation
from tunewright.inference.generation.shelves import Shelves
from tunewright.models.anatomy import AnyModule, text_config
from tunewright.models.scoring.library import attention_rule, forget_longest_sequence
from tunewright.ops.attention import AttentionRule
from tunewright.ops.forest import build_forest
from tunewright.ops.kernels import Kernels

_ATTENTION = "tunewright_generation"
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# (layer, query [token, heads, d], key, value, rule) -> [token, heads, d]
_Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionRule], Tensor]


class Runner(Protocol):
    def start(self, rows: Sequence[Generation]) -> Tensor: ...

    def advance(self) -> tuple[list[Generation], Tensor]: ...

    def drop(self, row: Generation) -> None: ...


class Separate:
    """Each row has the model's own cache, and a forward pass of its own."""

    def __init__(self, model: PreTrainedModel, device: Device, kernels: Kernels) -> None:
        self.model, self.device, self.kernels = model, device, kernels
        self._caches: dict[Generation, Any] = {}  # None from a model that has to read all of a row again
        takes = inspect.signature(model.forward).parameters
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in takes else {})
        self._takes_positions = "position_ids" in takes
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), "past_key_values")
        self._shifts: dict[Generation, int] = {}  # of positions, where an image takes fewer of them than tokens

    def start(self, rows: Sequence[Generation]) -> Tensor:
        return torch.cat([self._read(row) for row in rows])

    def advance(self) -> tuple[list[Generation], Tensor]:
        rows = list(self._caches)
        return rows, torch.cat([self._read(row) if self._caches[row] is None else self._feed(row) for row in rows])

    def drop(self, row: Generation) -> None:
        del self._caches[row], self._shifts[row]

    def _read(self, row: Generation) -> Tensor:
        base = self.model.base_model
        if hasattr(base, "rope_deltas"):  # Qwen-VL keeps those of its last prompt
            base.rope_deltas = None
        media = {name: _moved(value, self.device, self.model.dtype) for name, value in row.request.media.items()}
        logits = self._forward(row, row.request.prompt + row.tokens, media)
        shift = getattr(base, "rope_deltas", None)
        self._shifts[row] = 0 if shift is None else int(shift)
        return logits

    def _feed(self, row: Generation) -> Tensor:
        position = len(row.request.prompt) + len(row.tokens) - 1 + self._shifts[row]
        inputs = {"position_ids": self._upload([[position]])} if self._takes_positions and row.request.media else {}
        if hasattr(self.model.base_model, "rope_deltas"):
            self.model.base_model.rope_deltas = None
        return self._forward(row, row.tokens[-1:], inputs | {self._cache_name: self._caches[row]})

    def _forward(self, row: Generation, tokens: list[int], inputs: dict[str, Any]) -> Tensor:
        forget_longest_sequence(self.model)
        output = self.model(input_ids=self._upload([tokens]), **inputs, **self._options)
        self._caches[row] = next((value for name, value in output.items() if name in _CACHE_NAMES), None)
        return output.logits[:, -1]

    def _upload(self, values: list[list[int]]) -> Tensor:
        return self.device.upload(np.array(values, np.int64))


class Shelved(Separate):
    """Prompts are read one by one, by the stock model. Their caches then join one batch, recurrent states included."""

    def __init__(self, model: PreTrainedModel, device: Device, kernels: Kernels) -> None:
        super().__init__(model, device, kernels)
        AttentionInterface.register(_ATTENTION, _attention)
        self._stock_attention = text_config(model)._attn_implementation
        self._shelves: Shelves[Generation] = Shelves()
        self._recurrent = _RecurrentStates()

    def advance(self) -> tuple[list[Generation], Tensor]:
        indices = self._shelves.begin_step(self.device.upload)
        rows = list(indices)
        columns = self._upload([[row.tokens[-1], indices[row] + self._shifts[row]] for row in rows])
        cache = self._recurrent.arranged(rows)
        inputs = {"input_ids": columns[:, :1], "position_ids": columns[:, 1:], self._cache_name: cache}
        return rows, self._through(self._shelves.attend, **inputs, use_cache=cache is not None)[:, 0]

    def drop(self, row: Generation) -> None:
        del self._shifts[row]
        self._shelves.remove(row)
        self._recurrent.drop(row)

    def _read(self, row: Generation) -> Tensor:
        logits = super()._read(row)
        cache = self._caches.pop(row)
        states = {
            (index, side): part[0]
            for index, layer in enumerate(cache.layers)
            if getattr(layer, "keys", None) is not None
            for side, part in enumerate((layer.keys, layer.values))
        }
        self._shelves.add(row, len(row.request.prompt), states)
        self._recurrent.add(row, cache)
        return logits

    def _through(self, attend: _Attend, **inputs: Any) -> Tensor:
        """The logits, with `attend` for attention. The model is as the library made it again afterwards."""
        config = text_config(self.model)
        config._attn_implementation = _ATTENTION
        try:
            return self.model(**inputs, attend=attend).logits
        finally:
            config._attn_implementation = self._stock_attention


class Flat(Shelved):
    """Text prompts are read together in one flat row, without padding, and what they share is read once."""

    def start(self, rows: Sequence[Generation]) -> Tensor:
        logits = {row: self._read(row)[0] for row in rows if row.request.media}
        if texts := [row for row in rows if not row.request.media]:
            logits.update(zip(texts, self._read_together(texts), strict=True))
        return torch.stack([logits[row] for row in rows])

    def _read_together(self, rows: Sequence[Generation]) -> Tensor:
        # With a label after every token, the forest says where in the row each token of each prompt lies.
        prompts = [np.array([*row.request.prompt, 0], np.int32) for row in rows]
        forest = build_forest([TokenSequence(ids, np.arange(len(ids)) > 0) for ids in prompts], self.device.upload)
        paths = forest.label_rows.split([len(row.request.prompt) for row in rows])
        segments, states = forest.segments, {}

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
            states[layer, 0], states[layer, 1] = key, value
            return self.kernels.attention(query, key, value, segments, rule)

        inputs = {"input_ids": forest.ids[None], "position_ids": forest.positions[None], "use_cache": False}
        logits = self._through(attend, **inputs, logits_to_keep=torch.stack([path[-1] for path in paths]))
        for row, path in zip(rows, paths, strict=True):
            own = {name: part.index_select(0, path).transpose(0, 1) for name, part in states.items()}
            self._shelves.add(row, len(path), own)
            self._shifts[row] = 0
        return logits[0]


class _RecurrentStates:
    """The convolutional and recurrent states of a hybrid model's rows, as one cache of transformers."""

    def __init__(self) -> None:
        self._cache: Any = None
        self._rows: list[Generation] = []  # those in the cache, in its order
        self._joining: dict[Generation, list[Tensor]] = {}

    def add(self, row: Generation, cache: Any) -> None:
        if states := [holder[key] for holder, key in _state_places(cache)]:
            self._joining[row] = states
            if self._cache is None:
                self._cache = cache
                cache.update = lambda key, value, *_, **__: (key, value)  # the shelves keep these

    def drop(self, row: Generation) -> None:
        self._joining.pop(row, None)

    def arranged(self, rows: list[Generation]) -> Any:
        if self._cache is not None and rows != self._rows:
            for index, (holder, key) in enumerate(_state_places(self._cache)):
                states = dict(zip(self._rows, holder[key].split(1), strict=False))
                states |= {row: parts[index] for row, parts in self._joining.items()}
                holder[key] = torch.cat([states[row] for row in rows])
            self._rows, self._joining = rows, {}
        return self._cache


def _state_places(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where each state is held. By the version of transformers, a layer has one of each kind or a mapping of them."""
    for layer in cache.layers:
        for name in "conv_states", "recurrent_states":
            held = getattr(layer, name, None)
            places = [(held, key) for key in held] if isinstance(held, dict) else [(vars(layer), name)]
            yield from ((holder, key) for holder, key in places if holder.get(key) is not None)


def _attention(module: AnyModule, *inputs: Tensor, attend: _Attend, **options: Any) -> tuple[Tensor, None]:
    """[batch, heads, token, d] -> [batch, token, heads, d]. Either the batch or each of its rows has just one."""
    query, key, value = (states.transpose(1, 2).flatten(0, 1) for states in inputs[:3])
    if any(extra is not None for extra in (*inputs[3:], options.get("attention_mask"), options.get("s_aux"))):
        raise NotImplementedError("masks and sinks need the model's own attention")
    layer, rule = module.layer_idx, attention_rule(module, query, options)
    return attend(layer, query, key, value, rule).unflatten(0, (len(inputs[0]), -1)), None


def _moved(value: Any, device: Device, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(dtype if value.is_floating_point() else value.dtype).to(device.torch_device)
