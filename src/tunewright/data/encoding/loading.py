"""The encoder for a model and a stage."""

from tunewright.data.encoding.catalog import template_source
from tunewright.data.encoding.encoder import ChatEncoder, Encoder
from tunewright.data.encoding.preference import PairEncoder, VerdictEncoder
from tunewright.data.encoding.tokenizer import declared_stop_ids, load_tokenizer
from tunewright.data.encoding.vocabulary import Vocabulary
from tunewright.data.media import load_media
from tunewright.hub import model_folder
from tunewright.recipe import EncodingSettings, ModelSettings

_ENCODERS = {"pt": Encoder, "sft": ChatEncoder, "dpo": PairEncoder, "rm": PairEncoder, "kto": VerdictEncoder}


def load_encoder(model: ModelSettings, settings: EncodingSettings) -> Encoder:
    template_source(settings.template)  # a mistyped name should not wait for a download
    tokenizer = load_tokenizer(model)
    known = range(len(tokenizer))
    stop_ids = [id_ for id_ in declared_stop_ids(model_folder(model, weights=False)) if id_ in known]
    return _ENCODERS[settings.stage](Vocabulary(tokenizer), settings, stop_ids, load_media(model, settings))
