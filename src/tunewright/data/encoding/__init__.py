"""Conversations and plain text to tokens and loss masks. Importing this loads neither transformers nor torch."""

from tunewright.data.encoding.display import decode_pieces
from tunewright.data.encoding.encoder import Encoded, Encoder
from tunewright.data.encoding.fingerprint import encoder_fingerprint
from tunewright.data.encoding.loading import load_encoder
from tunewright.data.encoding.tokenizer import load_tokenizer

__all__ = ["Encoded", "Encoder", "decode_pieces", "encoder_fingerprint", "load_encoder", "load_tokenizer"]
