"""Says in today's keys what FastChat and older releases of LLaMA-Factory said in theirs."""

from tunewright.recipe.catalogue import OPTIMIZERS
from tunewright.recipe.draft import Draft, same
from tunewright.recipe.settings import FIELDS

FASTCHAT_DEFAULTS = {"model_name_or_path": "facebook/opt-125m", "template": "fastchat", "cutoff_len": 512}
FASTCHAT_LORA_DEFAULTS = {"lora_alpha": 16, "lora_dropout": 0.05, "lora_target": ("q_proj", "v_proj")}
_OLD_LENGTH = 512
_LONGEST_SIDE = 2048  # 0.9.0 gave a side and 0.9.1 an area, under one name


def translate(draft: Draft) -> None:
    _fastchat(draft)
    _old_keys(draft)
    _implied_by_switches(draft)
    _fp8(draft)
    _optimizer(draft)
    _what_to_run(draft)


def _uses_lora(draft: Draft) -> bool:
    return not any(same(draft.values.get("finetuning_type"), method) for method in ("full", "freeze"))


def _fastchat(draft: Draft) -> None:
    values = draft.values
    if "data_path" in values:
        if _uses_lora(draft) and not any(key.startswith(("lora_", "finetuning_type", "q_lora")) for key in values):
            draft.notes.append("Read as FastChat's train_lora.py. To tune every weight, add finetuning_type=full.")
        for key, value in (FASTCHAT_DEFAULTS | (FASTCHAT_LORA_DEFAULTS if _uses_lora(draft) else {})).items():
            values.setdefault(key, value)
    for old, new in (("data_path", "dataset"), ("eval_data_path", "eval_dataset")):
        if old in values:
            path = values.pop(old)
            draft.derive(new, path if isinstance(path, bool | list) else [path], origin=old)
    if draft.take("q_lora", bool):
        draft.derive("quantization_bit", 4, origin="q_lora")
        draft.written["quantization_bit"] = "quantization_bit (from q_lora)"


def _old_keys(draft: Draft) -> None:
    values = draft.values
    lengths = ("max_source_length", "max_target_length")
    if given := [key for key in lengths if key in values]:
        draft.derive("cutoff_len", sum(draft.take(key, int, _OLD_LENGTH) for key in lengths), origin=given[0])
    if (checkpoint := values.pop("checkpoint_dir", None)) is not None:
        if _uses_lora(draft):
            draft.derive("adapter_name_or_path", checkpoint, origin="checkpoint_dir")
        else:
            values.pop("model_name_or_path", None)
            draft.derive("model_name_or_path", checkpoint, origin="checkpoint_dir")
    if (resume := draft.take("resume_lora_training", bool)) is not None:
        draft.derive("create_new_adapter", not resume, origin="resume_lora_training")
    orpo_beta = values.pop("orpo_beta", None)
    if same(values.get("stage"), "orpo"):
        values.update(stage="dpo", pref_loss="orpo")
        if orpo_beta is not None:
            values["pref_beta"] = orpo_beta
    elif orpo_beta is not None and not same(orpo_beta, 0.1):
        draft.ignored.append("orpo_beta")
    for medium in ("image", "video"):
        if (size := draft.take(f"{medium}_resolution", int)) is not None:
            values.setdefault(f"{medium}_max_pixels", size**2 if size <= _LONGEST_SIDE else size)


def _implied_by_switches(draft: Draft) -> None:
    values = draft.values
    if draft.take("train_mm_proj_only", bool):
        values.update(freeze_vision_tower=True, freeze_language_model=True, freeze_multi_modal_projector=False)
    if draft.peek("pure_bf16", bool):
        values["bf16"] = True
    seed = draft.take("data_seed", int)
    if seed is not None and not same(seed, values.get("seed", FIELDS["seed"].default)):
        draft.refuse("data_seed", seed, "seed orders the data; set that instead")


def _fp8(draft: Draft) -> None:
    if not draft.take("fp8", bool):
        return
    precision = draft.values.get("precision", "auto")
    if same(precision, "auto"):
        draft.values["precision"] = "fp8"
    elif not same(precision, "fp8"):
        draft.ignored.append("fp8")


def _optimizer(draft: Draft) -> None:
    values = draft.values
    for ours, theirs in OPTIMIZERS.items():
        if any(same(values.get("optim"), name) for name in theirs):
            values["optim"] = ours
    for switch, name in ("adafactor", "adafactor"), ("use_muon", "muon"):
        if draft.take(switch, bool):
            values["optim"] = name


def _what_to_run(draft: Draft) -> None:
    values = draft.values
    predicts, evaluates = draft.peek("do_predict", bool), draft.peek("do_eval", bool)
    has_eval_data = "eval_dataset" in values or draft.peek("val_size", float)
    trains = draft.take("do_train", bool)
    if trains is None:
        during_training = str(values.get("eval_strategy")).lower() in ("steps", "epoch")
        # With an adapter, `do_eval` alone is how LLaMA-Factory users score a finished run.
        can_train_first = "dataset" in values and has_eval_data and "adapter_name_or_path" not in values
        trains = during_training or not (predicts or (evaluates and not can_train_first))
    values["do_train"] = bool(trains)
    if not trains and (predicts or evaluates) and "dataset" in values and not has_eval_data:
        draft.derive("eval_dataset", values.pop("dataset"), origin="dataset")
