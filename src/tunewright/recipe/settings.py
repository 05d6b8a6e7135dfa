"""The typed recipe: every section, and what reading it had to say."""

from typing import Any, NamedTuple

from pydantic import SecretStr

from tunewright.errors import RecipeError
from tunewright.recipe.checks import training_faults
from tunewright.recipe.documents import write_yaml
from tunewright.recipe.section import Section
from tunewright.recipe.sections.compute import ComputeSettings
from tunewright.recipe.sections.data import DataSettings, EncodingSettings
from tunewright.recipe.sections.inference import ExportSettings, GenerationSettings
from tunewright.recipe.sections.model import ModelSettings, TuningSettings
from tunewright.recipe.sections.optimization import OptimizerSettings, ScheduleSettings
from tunewright.recipe.sections.output import OutputSettings
from tunewright.recipe.sections.preference import PREFERENCE_STAGES, PreferenceSettings


class Refusal(NamedTuple):
    """A setting that would change what is learned, and that cannot be honoured."""

    key: str
    value: Any
    message: str


class Recipe(Section):
    model: ModelSettings
    tuning: TuningSettings = TuningSettings()
    data: DataSettings = DataSettings()
    encoding: EncodingSettings = EncodingSettings()
    preference: PreferenceSettings = PreferenceSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    compute: ComputeSettings = ComputeSettings()
    output: OutputSettings = OutputSettings()
    generation: GenerationSettings = GenerationSettings()
    export: ExportSettings = ExportSettings()
    notes: tuple[str, ...] = ()
    refusals: tuple[Refusal, ...] = ()

    def __eq__(self, other: object) -> bool:
        """Recipes are equal when they ask for the same job; notes and secrets do not count."""
        return isinstance(other, Recipe) and self.resolved() == other.resolved()

    def idle_keys(self) -> list[str]:
        stage = self.encoding.stage
        idle = [key for name in SECTIONS for key in getattr(self, name).idle_keys()]
        idle += [key for key in PreferenceSettings.model_fields if key not in self.preference.keys_in_use(stage)]
        if stage in PREFERENCE_STAGES:
            idle += ["lora_dropout", "neftune_noise_alpha", "compute_accuracy", "neat_packing"]
            if self.data.packing and not self.data.neat_packing:
                idle.append("packing")
        return idle

    def check_trainable(self) -> None:
        """Raises one error that names everything between this recipe and a training run."""
        if self.refusals:
            problems, remedy = [refusal.message for refusal in self.refusals], "Remove or change each setting named."
        else:
            problems, remedy = training_faults(self), ""
        if problems:
            raise RecipeError("\n  ".join(["This recipe cannot be trained:", *problems]), remedy)

    def check_data_keys(self) -> None:
        """Showing the data needs less than training does: only that the keys which shape it can be honoured."""
        for refusal in self.refusals:
            if refusal.key in DataSettings.model_fields | EncodingSettings.model_fields:
                raise RecipeError(refusal.message)

    def resolved(self) -> dict[str, Any]:
        """Every setting under today's name, without secrets: itself a recipe, which reads back equal."""
        values: dict[str, Any] = {}
        for name in SECTIONS:
            values |= getattr(self, name).model_dump(mode="json", exclude=SECRET_KEYS)
        if "enable_thinking" not in self.encoding.model_fields_set:  # unset leaves it to the template
            del values["enable_thinking"]
        return values | {refusal.key: refusal.value for refusal in self.refusals}

    def to_yaml(self) -> str:
        return write_yaml(self.resolved())


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Recipe.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
FIELDS = {key: field for section in SECTIONS.values() for key, field in section.model_fields.items()}
SECRET_KEYS = frozenset(key for key, field in FIELDS.items() if field.annotation == SecretStr | None)
