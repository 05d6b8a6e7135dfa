"""Asks the model's own processor what an image or a video becomes: its tokens before training, its pixels during it.

The processor is always given one medium alone, so that what it returns does not depend on the batch.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewright.data.conversation import UnusableRow
from tunewright.data.media.references import image_uri, shown
from tunewright.data.media.sizes import Area, Clip, Sampling, Size
from tunewright.data.sample import KINDS, Kind, Medium, Placed, TokenSequence
from tunewright.errors import DataError, RecipeError
from tunewright.hub import model_folder
from tunewright.recipe import EncodingSettings, ModelSettings

Arrays = dict[str, NDArray[Any]]
PROCESSOR_FILES = "*processor_config.json"
PACKAGES = {"PIL": "pillow", "torchvision": "torchvision", "av": "av"}


class Expansion(NamedTuple):
    """What the processor writes in place of a medium's marker."""

    text: str
    ids: NDArray[np.int32]
    filled: int  # how many of them the tower fills; the others are their frame


class Pixels(NamedTuple):
    inputs: Arrays  # of the model, each with a batch axis
    token_types: dict[str, int]  # inputs with an entry for each token, and their value on this medium's tokens


def load_media(model: ModelSettings, settings: EncodingSettings, kinds: Sequence[Kind] = ()) -> "Media | None":
    """None for a model that reads only text. `kinds` are those that the data has."""
    folder = model_folder(model, weights=False)
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):  # reported by whoever builds the model
        return None
    media = Media(folder, config, model, settings, kinds) if config.get("vision_config") is not None else None
    return media if media and media.token_ids else None


class Media:
    """Costs nothing until a row has an image: only then is the processor loaded."""

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        model: ModelSettings,
        settings: EncodingSettings,
        kinds: Sequence[Kind],
    ) -> None:
        self._folder, self._config, self._model, self._kinds = folder, config, model, kinds
        self._area = Area(settings.image_min_pixels, settings.image_max_pixels)
        frame_area = Area(settings.video_min_pixels, settings.video_max_pixels)
        self._sampling = Sampling(frame_area, settings.video_fps, settings.video_maxlen)
        found = {kind: config.get(f"{kind}_token_id", config.get(f"{kind}_token_index")) for kind in KINDS}
        self.token_ids: dict[Kind, int] = {kind: id_ for kind, id_ in found.items() if id_ is not None}
        self._expand = lru_cache(maxsize=4096)(self._expansion)

    @cached_property
    def processor(self) -> Any:
        name = self._model.model_name_or_path
        if missing := [package for module, package in PACKAGES.items() if not find_spec(module)]:
            raise RecipeError(
                f"Images and videos need {' and '.join(missing)}.", 'Run: pip install "tunewright[vision]"'
            )
        from transformers import AutoProcessor

        try:
            processor = AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._model.trust_remote_code)
            if not (hasattr(processor, "image_processor") and hasattr(processor, "image_token")):
                raise ValueError("it has none that marks images in the text")
        except Exception as error:
            raise RecipeError(
                f"model_name_or_path: cannot load the processor of {name}: {' '.join(str(error).split())[:300]}",
                "Check that its preprocessor_config.json or processor_config.json is there and whole.",
            ) from error
        if getattr(getattr(processor, "video_processor", None), "cap_pixels_per_frame", False) is None:
            # Its default, less a warning. The recipe has the cap.
            processor.video_processor.cap_pixels_per_frame = False
        processor.tokenizer("a")  # the first call changes its settings, which two threads must not do at once
        return processor

    def framed(self, token: str, tokenizer: Any) -> str:
        """A medium's token as templates write it."""
        ends = [self._config.get(f"vision_{end}_token_id") for end in ("start", "end")]
        return token if None in ends else token.join(tokenizer.convert_ids_to_tokens(ends))

    def marker(self, kind: Kind) -> str:
        """The text that the processor replaces."""
        if kind not in self.token_ids or not hasattr(self.processor, f"{kind}_processor"):
            raise UnusableRow(f"a {kind}, which this model does not take")
        return self.framed(getattr(self.processor, f"{kind}_token"), self.processor.tokenizer)

    def expansion(self, medium: Medium) -> Expansion:
        """Raises UnusableRow for a file that could not be trained on."""
        self.marker(medium.kind)
        from tunewright.data.media import images, videos

        if medium.kind == "image":
            return self._expand(images.image_size(medium.files[0], self._area), None)
        clip = videos.clip_of(medium.files, self._sampling)
        return self._expand(clip.size, clip)

    def pixels(self, placed: Placed) -> Pixels:
        """Safe to call from several threads, once `processor` has been read."""
        from tunewright.data.media import images, videos

        (kind, files), clip = placed.medium, None
        try:
            if kind == "image":
                frames = [images.read_image(files[0], self._area)]
            else:
                clip = videos.clip_of(files, self._sampling)
                frames = videos.read_frames(files, clip, self._sampling)
            outputs = self._process([np.array(frame) for frame in frames], clip)
        except UnusableRow as fault:
            raise DataError(f"{shown(files[0])} cannot be read any more: {fault}.", _AGAIN) from fault
        arrays = {name: np.asarray(value) for name, value in outputs.items() if name != "attention_mask"}
        ids = arrays.pop("input_ids")
        filled = np.flatnonzero(ids == self.token_ids[kind])
        if filled[-1] + 1 - filled[0] != placed.end - placed.start:
            raise DataError(f"{shown(files[0])} has changed its size since the data was prepared.", _AGAIN)
        types = {name: int(arrays.pop(name)[0, filled[0]]) for name in [*arrays] if name.endswith("token_type_ids")}
        return Pixels(arrays, types)

    @cached_property
    def blanks(self) -> list[TokenSequence]:
        """For each kind in the data, a small medium and its frame, with no labels."""
        return [self._blank(kind) for kind in self._kinds]

    def _blank(self, kind: Kind) -> TokenSequence:
        """Oblong and shaded, so that mixing up its axes shows in a rehearsal."""
        from PIL import Image

        frame = image_uri(Image.radial_gradient("L").resize((128, 32) if kind == "image" else (64, 32)))
        medium = Medium(kind, (frame,) * (1 if kind == "image" else 4))
        expansion = self.expansion(medium)
        ids = expansion.ids
        return TokenSequence(ids, np.zeros(len(ids), np.bool_), self.place(ids, [(medium, expansion)]))

    def place(self, ids: NDArray[np.int32], media: Sequence[tuple[Medium, Expansion]]) -> tuple[Placed, ...]:
        """Finds the first of `media` in `ids`, as many as are there."""
        filled = {kind: np.flatnonzero(ids == id_) for kind, id_ in self.token_ids.items()}
        placed = []
        for medium, expansion in media:
            own, filled[medium.kind] = np.split(filled[medium.kind], [expansion.filled])
            if len(own) == expansion.filled:
                placed.append(Placed(medium, int(own[0]), int(own[-1]) + 1))
            elif len(own):
                raise UnusableRow(_SPELT_OUT)
        if any(map(len, filled.values())):
            raise UnusableRow(_SPELT_OUT)
        return tuple(sorted(placed, key=lambda each: each.start))

    def chat_template(self) -> str | None:
        """Older checkpoints keep the processor's template in a file that tokenizers do not read."""
        file = self._folder / "chat_template.json"
        if not file.is_file() or (self._folder / "chat_template.jinja").is_file():
            return None
        try:
            return str(json.loads(file.read_bytes())["chat_template"])
        except (ValueError, KeyError) as error:
            raise RecipeError(f"model_name_or_path: {file} is damaged.", "Fetch it again.") from error

    def save(self, folder: Path) -> None:
        """The processor takes its tokenizer and template from the files that the tokenizer saves beside these."""
        for path in self._folder.glob(PROCESSOR_FILES):
            if not (folder / path.name).exists() or not path.samefile(folder / path.name):
                shutil.copyfile(path, folder / path.name)

    def _expansion(self, size: Size, clip: Clip | None) -> Expansion:
        frames = [np.zeros((*size[::-1], 3), np.uint8)] * (len(clip.taken) if clip else 1)
        try:
            # Shapes without arithmetic, in a few milliseconds. There is no Lanczos filter on that device.
            outputs = self._process(frames, clip, device="meta", resample=3)
        except UnusableRow:
            outputs = self._process(frames, clip)
        if "cross_attention_mask" in outputs:
            raise RecipeError(
                f"model_name_or_path: {self._model.model_name_or_path} reads images by cross-attention.",
                "Train it on text, or choose a model that takes images as tokens, such as Qwen2.5-VL.",
            )
        ids = np.asarray(outputs["input_ids"][0], np.int32)
        text = self.processor.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
        return Expansion(text, ids, int((ids == self.token_ids["video" if clip else "image"]).sum()))

    def _process(self, frames: list[NDArray[np.uint8]], clip: Clip | None, **options: Any) -> Mapping[str, Any]:
        options |= {"add_special_tokens": False, "return_tensors": "pt", "input_data_format": "channels_last"}
        if clip:
            metadata = {"total_num_frames": clip.total, "fps": clip.fps, "frames_indices": list(clip.taken)}
            options |= {"videos": [np.stack(frames)], "video_metadata": [metadata], "do_sample_frames": False}
        else:
            options |= {"images": [frames]}
        try:
            return self.processor(text=[self.marker("video" if clip else "image")], **options)
        except (ValueError, TypeError, RuntimeError) as error:
            raise UnusableRow("media that the model's processor refuses", str(error)[:200]) from error


_SPELT_OUT = "the text spells out the model's own token for an image or a video"
_AGAIN = "Put the file back as it was, or run the command again to have the data checked anew."


def joined(pixels: Sequence[Pixels]) -> Arrays:
    """Several media's inputs as one batch. Those cut into tiles are padded with empty ones, which models skip."""
    parts: dict[str, list[NDArray[Any]]] = {}
    for each in pixels:
        for name, array in each.inputs.items():
            parts.setdefault(name, []).append(array)
    return {name: _concatenated(arrays) for name, arrays in parts.items()}


def token_types(sequences: Sequence[TokenSequence], pixels: Mapping[Medium, Pixels]) -> Arrays:
    """The inputs that say which tokens are media: [sequence, longest], padded on the right."""
    types: Arrays = {}
    for row, sequence in enumerate(sequences):
        for medium, start, end in sequence.media:
            filled = sequence.ids[start:end] == sequence.ids[start]
            for name, value in pixels[medium].token_types.items():
                array = types.setdefault(name, np.zeros((len(sequences), max(map(len, sequences))), np.int64))
                array[row, start:end] = value * filled
    return types


def _concatenated(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if len(arrays) == 1:
        return arrays[0]
    shape = np.max([array.shape for array in arrays], 0)
    whole, start = np.zeros((sum(map(len, arrays)), *shape[1:]), arrays[0].dtype), 0
    for array in arrays:
        corner = tuple(map(slice, array.shape))
        whole[start:][corner] = array
        start += len(array)
    return whole
