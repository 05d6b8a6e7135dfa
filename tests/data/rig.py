"""Writes data files, prepares them, and reads the samples back as text."""

import json

from tokenizers import Tokenizer

from tunewright.data import prepare_data
from tunewright.recipe import read_recipe

CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def pairs(count, tag="a"):
    return [{"instruction": f"q{number}", "output": f"{tag}{number}"} for number in range(count)]


class Rig:
    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def write(self, name, content):
        """Bytes or text as they are; rows as JSON Lines."""
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def register(self, **entries):
        self.write("dataset_info.json", json.dumps(entries))

    def recipe(self, dataset, **settings):
        given = {"model_name_or_path": str(self.model), "dataset": dataset, "dataset_dir": str(self.folder)}
        return read_recipe(given | settings)

    def prepare(self, dataset, **settings):
        recipe = self.recipe(dataset, **settings)
        return prepare_data(recipe.model, recipe.data, recipe.encoding, recipe.schedule)

    def decode(self, ids):
        return self.tokenizer.decode(ids.tolist(), skip_special_tokens=False)

    def texts(self, samples):
        return [self.decode(sequence.ids) for sample in samples for sequence in sample]

    def answers(self, samples):
        learned = (self.decode(sequence.ids[sequence.labelled]) for sample in samples for sequence in sample)
        return [text.removesuffix("<end>") for text in learned]
