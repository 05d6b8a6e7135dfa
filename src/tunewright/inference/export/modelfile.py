"""Restates the trained chat template for Ollama, which reads Go templates, from what it writes around each message."""

import re

from tunewright.data.conversation import Conversation, Message, UnusableRow
from tunewright.data.encoding import Encoder
from tunewright.data.encoding.renderer import PROBE


def modelfile(encoder: Encoder, source: str, context: int) -> str:
    """`source` is the path of the weights, from the Modelfile's folder."""
    stops = encoder.tokenizer.convert_ids_to_tokens(list(encoder.stop_token_ids))
    lines = [f"FROM {source}", f'TEMPLATE """{_template(encoder)}"""', *(f'PARAMETER stop "{stop}"' for stop in stops)]
    return "\n".join([*lines, f"PARAMETER num_ctx {context}", ""])


def _template(encoder: Encoder) -> str:
    question = PROBE.question
    opening, prompting = _frame(encoder, [question]) or ("", "")
    later = _frame(encoder, [question, PROBE.answer, question])
    if not later:
        return "{{ .Prompt }}"
    if system := _frame(encoder, [PROBE.system, question]):
        opening = f"{{{{ if .System }}}}{system[0]}{{{{ .System }}}}{system[1]}{{{{ else }}}}{opening}{{{{ end }}}}"
    if prompting != later[1]:  # the last question alone may open a think block
        prompting = f"{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{prompting}{{{{ else }}}}{later[1]}{{{{ end }}}}"
    return (
        f"{opening}{{{{ range $i, $_ := .Messages }}}}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{prompting}'
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{later[2]}{{{{ end }}}}{{{{ end }}}}'
    )


def _frame(encoder: Encoder, messages: list[Message]) -> list[str]:
    """The text before, between and after the messages; nothing if the template does not write each of them once."""
    tokenizer = encoder.tokenizer
    try:
        ids = encoder.prompt(Conversation(messages)).ids.tolist()
    except UnusableRow:
        return []
    if encoder.prompt("").ids.tolist() == ids[:1]:  # Ollama adds BOS where the tokenizer would
        ids = ids[1:]
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    pieces = re.split("|".join(message["content"] for message in messages), text)
    return [_literal(piece) for piece in pieces] if len(pieces) == len(messages) + 1 else []


def _literal(text: str) -> str:
    """Braces would open an action, and three quotes would end the Modelfile's string."""
    return re.sub(r'\{(?=\{|$)|"(?=")', lambda found: f'{{{{ "\\x{ord(found[0]):02x}" }}}}', text)
