"""Token ids back to text, a piece for each token."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from tunewright.data.encoding.tokenizer import load_tokenizer
from tunewright.hub import model_folder
from tunewright.recipe import EncodingSettings, ModelSettings

_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def decode_pieces(model: ModelSettings, settings: EncodingSettings, ids: Sequence[int]) -> list[str]:
    """The text of each token. A character split over several tokens goes to the last of them."""
    file = model_folder(model, weights=False) / "tokenizer.json"
    ids = [int(token) for token in ids]
    tokenizer = Tokenizer.from_file(str(file)) if file.is_file() else None
    if tokenizer is None or any(tokenizer.id_to_token(token) is None for token in set(ids)):
        tokenizer = load_tokenizer(model)

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(ids[start:end], skip_special_tokens=False)

    # Decoders drop the space that opens a text, so each piece is read off after the piece before it.
    pieces = []
    context = shown = 0
    for end in range(1, len(ids) + 1):
        text = decode(context, end)
        if text.endswith("\ufffd") and end < min(len(ids), shown + 2 * _LONGEST_CHARACTER):
            pieces.append("")
        else:
            pieces.append(text[len(decode(context, shown)) :])
            context, shown = shown, end
    return pieces
