import json
import os
import shutil
import subprocess

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import tunewright
from tests import tiny
from tests.data.encoding import vocabularies
from tests.inference.lessons import greedy, user
from tunewright.data import prepare_data
from tunewright.data.encoding import Encoder
from tunewright.errors import RecipeError, TunewrightError
from tunewright.inference.export import merging
from tunewright.recipe import read_recipe
from tunewright.workflows import export as exporting

IDS = torch.arange(4, 40)[None]
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp on PATH")


def write_adapter(folder, base, size=0.05, **options):
    """With stock PEFT, and random where training would have changed it."""
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.add_(size * torch.randn_like(parameter))
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def stock(base, adapter=None, **options):
    model = AutoModelForCausalLM.from_pretrained(base, **{"dtype": torch.float32} | options)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).requires_grad_(False)


def test_stock_transformers_get_the_tuned_models_text_from_readable_shards(adapted, tmp_path):
    umask = os.umask(0o027)
    try:
        result = tunewright.export(adapted, export_dir=tmp_path / "out", export_size=2e-4)
    finally:
        os.umask(umask)
    assert len([name for name in result.files if name.endswith(".safetensors")]) > 1
    assert {(result.export_dir / name).stat().st_mode & 0o777 for name in result.files} == {0o640}
    assert result.drift < 1e-5 < 1e-2 < result.effect

    tokenizer = AutoTokenizer.from_pretrained(result.export_dir)
    prompt = tokenizer.apply_chat_template([user("oak")], add_generation_prompt=True, return_tensors="pt")
    assert "Be brief." in tokenizer.decode(prompt["input_ids"][0])
    tokens = stock(result.export_dir).generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :].tolist()
    tuned = stock(adapted["model_name_or_path"], adapted["output_dir"])
    assert tokens == greedy(tuned, prompt["input_ids"][0].tolist(), 12, [2])
    reply = tunewright.load(result.export_dir, precision="fp32").chat("oak", max_tokens=12, temperature=0)
    assert reply.text == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head"], "use_rslora": True}),  # one side of tied embeddings
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),  # both sides, trained apart
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("qwen2", {"bias": "all"}),
        ("llama", {"target_modules": ["lm_head", "q_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("lfm2", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_of_adapter_is_exported_and_served_as_peft_runs_it(model_folder, tmp_path, family, options):
    adapter = write_adapter(tmp_path / "adapter", model_folder(family), **options)
    tuned, before = stock(model_folder(family), adapter), (model_folder(family) / "model.safetensors").read_bytes()
    tunewright.export(adapter, export_dir=tmp_path / "out")
    torch.testing.assert_close(stock(tmp_path / "out")(IDS).logits, tuned(IDS).logits, atol=2e-4, rtol=0)
    assert (model_folder(family) / "model.safetensors").read_bytes() == before
    model = tunewright.load(adapter, precision="fp32", do_sample=False, max_new_tokens=6)
    *_, (_, row) = model.engine.run([model.chats.request("red oak", model.sampling)])
    assert row.tokens == greedy(tuned, row.request.prompt, 6, [2])


@pytest.mark.parametrize("options", [{}, {"infer_dtype": "float16"}, {"quantization_bit": 4}], ids=str)
def test_a_model_too_large_for_memory_is_merged_on_disk_to_the_same_bytes(adapted, tmp_path, monkeypatch, options):
    if "quantization_bit" in options:
        pytest.importorskip("bitsandbytes")
    tunewright.export(adapted, export_dir=tmp_path / "memory", **options)
    mapped, from_file = [], torch.from_file
    monkeypatch.setattr(torch, "from_file", lambda name, **how: mapped.append(name) or from_file(name, **how))
    monkeypatch.setattr(exporting, "host_memory", lambda: (2**30, 10**5))
    tunewright.export(adapted, export_dir=tmp_path / "disk", **options)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("memory", "disk")}) == 1
    assert len(mapped) > 20


@pytest.mark.parametrize("settings", [{"template": "qwen3_nothink"}, {"enable_thinking": False}], ids=str)
def test_a_hybrid_model_trained_not_to_think_is_exported_with_trainings_prompt(recipe, tmp_path, settings):
    base, tokenizer = shutil.copytree(recipe["model_name_or_path"], tmp_path / "base"), tiny.tokenizer()
    tokenizer.chat_template = vocabularies.published_template("qwen3")
    tokenizer.save_pretrained(base)
    (tmp_path / "one.json").write_text(json.dumps([{"instruction": "oak", "output": "sails"}]))
    recipe |= {"model_name_or_path": base, "dataset": tmp_path / "one.json", "max_steps": 2, **settings}
    asked = read_recipe(recipe)
    [trained] = prepare_data(asked.model, asked.data, asked.encoding, asked.schedule).train[0]

    saved = AutoTokenizer.from_pretrained(tunewright.export(tunewright.train(recipe).output_dir).export_dir)
    served = saved.apply_chat_template([user("oak")], add_generation_prompt=True)["input_ids"]
    assert served == trained.ids[: trained.labelled.argmax()].tolist()
    assert saved.chat_template != tokenizer.chat_template


def test_an_export_whose_template_is_not_trainings_is_discarded(adapted, tmp_path, monkeypatch):
    monkeypatch.setattr(Encoder, "save", lambda _, folder: tiny.tokenizer().save_pretrained(folder))
    with pytest.raises(TunewrightError, match="does not make training's prompts"):
        tunewright.export(adapted, export_dir=tmp_path / "out")


def test_new_tokens_trained_in_a_tied_embedding_and_head_survive_the_export(recipe, tmp_path):
    (tmp_path / "new.json").write_text(json.dumps([{"instruction": "oak", "output": "<f><a>"}]))
    tokens = {"add_special_tokens": "<a>,<b>,<c>,<d>,<e>,<f>", "additional_target": "embed_tokens,lm_head"}
    run = tunewright.train(recipe, dataset=tmp_path / "new.json", max_steps=25, **tokens).output_dir
    folder = tunewright.export(run).export_dir
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([user("oak")], add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(greedy(stock(folder), prompt, 5, [2])) == "<f><a><|im_end|>"


def test_a_merge_recipe_that_does_not_mention_qlora_still_gets_the_trained_base(recipe, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = tunewright.train(recipe, quantization_bit=4, max_steps=1).output_dir
    merge = {"model_name_or_path": recipe["model_name_or_path"], "adapter_name_or_path": run}
    exports = [
        tunewright.export(run),
        tunewright.export(merge, export_dir=tmp_path / "silent"),
        tunewright.export(merge, export_dir=tmp_path / "original", quantization_bit="none"),
    ]
    of_run, silent, original = ((each.export_dir / "model.safetensors").read_bytes() for each in exports)
    assert of_run == silent != original


def test_qlora_is_merged_into_the_weights_that_it_was_trained_on(model_folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    base, options = model_folder("qwen2"), {"quantization_bit": 4, "use_cpu": True, "precision": "fp32"}
    adapter = write_adapter(tmp_path / "adapter", base)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    tuned = stock(base, adapter, quantization_config=config, device_map="cpu").train()  # eval may compute in bf16
    tunewright.export(adapter, export_dir=tmp_path / "out", **options)
    torch.testing.assert_close(stock(tmp_path / "out")(IDS).logits, tuned(IDS).logits, atol=2e-4, rtol=0)
    served, merged = (tunewright.load(adapter, **options), tunewright.load(tmp_path / "out", precision="fp32"))
    assert served.chat("oak", max_tokens=4, temperature=0) == merged.chat("oak", max_tokens=4, temperature=0)


@pytest.mark.parametrize(
    "settings",
    [{"add_special_tokens": "<a>,<b>,<c>,<d>,<e>,<f>"}, {"pissa_init": True}, {"stage": "pt"}, {"quantization_bit": 8}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_run_and_its_export_continue_text_alike(recipe, tmp_path, settings):
    if "quantization_bit" in settings:
        pytest.importorskip("bitsandbytes")
    if "stage" in settings:
        (tmp_path / "text.jsonl").write_text('{"text": "red oak sails"}\n' * 4)
        recipe["dataset"] = tmp_path / "text.jsonl"
    run = tunewright.train(recipe, max_steps=2, **settings).output_dir
    result = tunewright.export(run)
    models = [tunewright.load(folder, precision="fp32", use_cpu=True) for folder in (run, result.export_dir)]
    assert result.drift < 1e-4 < result.effect
    assert len({model.complete("red <f> oak", max_tokens=3, temperature=0) for model in models}) == 1


def test_a_change_that_bf16_would_round_away_survives_the_export_and_is_served_apart(tmp_path, monkeypatch):
    tiny.model("qwen2").to(torch.bfloat16).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    faint, weak, strong = (write_adapter(tmp_path / str(size), tmp_path / "base", size) for size in (2e-4, 5e-4, 0.05))

    def values(model):
        return torch.cat([weight.float().flatten() for weight in model.state_dict().values()])

    base = values(stock(tmp_path / "base"))
    change = values(stock(tmp_path / "base", weak).merge_and_unload()) - base
    by_peft = values(stock(tmp_path / "base", weak, dtype=torch.bfloat16).merge_and_unload()) - base
    ours = values(stock(tunewright.export(weak, export_dir=tmp_path / "out").export_dir)) - base
    assert by_peft @ change / (change @ change) < 0.9
    assert ours @ change / (change @ change) == pytest.approx(1, abs=0.02)
    assert ((ours - change).abs() <= (base + change).abs() / 128 + 1e-7).all()  # a step of bf16
    assert not ours[change == 0].any()
    with monkeypatch.context() as patch, pytest.raises(TunewrightError, match=r"keeps only .*\nSet infer_dtype"):
        patch.setattr(merging, "is_faint", lambda _: False)
        tunewright.export(faint, export_dir=tmp_path / "refused")
    assert not list((tmp_path / "refused").iterdir())
    assert tunewright.export(faint, export_dir=tmp_path / "out", infer_dtype="float32").drift < 1e-5
    assert tunewright.export(strong, export_dir=tmp_path / "out").drift < 0.03
    assert stock(tmp_path / "out", dtype="auto").dtype == torch.bfloat16
    for adapter, is_apart in (faint, True), (strong, False):
        model = tunewright.load(adapter, infer_dtype="bfloat16").engine._runner.model
        assert any("lora_A" in name for name, _ in model.named_parameters()) == is_apart


def test_a_faulty_merge_and_an_unused_key_fail_and_leave_the_earlier_export(model_folder, tmp_path, monkeypatch):
    adapter, out = write_adapter(tmp_path / "adapter", model_folder()), tmp_path / "out"
    tunewright.export(adapter, export_dir=out)
    earlier = {file.name: file.read_bytes() for file in out.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(TunewrightError, match="read back and discarded"):
        patch.setattr(merging, "_merged_weight", lambda layer: layer.base_layer.weight.data)
        tunewright.export(adapter, export_dir=out)
    tensors = load_file(adapter / "adapter_model.safetensors")
    stray = {"base_model.model.model.layers.9.mlp.up_proj.lora_A.weight": torch.ones(4, 64)}
    save_file({name: tensor.clone() for name, tensor in tensors.items()} | stray, adapter / "adapter_model.safetensors")
    with pytest.raises(RecipeError, match=r"layers\.9"):
        tunewright.export(adapter, export_dir=out)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == earlier


def test_only_an_earlier_export_is_ever_replaced(adapted, tmp_path):
    out = tmp_path / "out"
    tunewright.export(adapted, export_dir=out, export_size=2e-4)
    assert tunewright.export(adapted, export_dir=out).files == sorted(file.name for file in out.glob("[!.]*"))
    (out / "Modelfile").write_text("edited")
    (tmp_path / "link").symlink_to(adapted["model_name_or_path"])
    for folder in out, tmp_path, tmp_path / "link", adapted["output_dir"]:
        with pytest.raises(RecipeError, match=r"export_dir: .* holds"):
            tunewright.export(adapted, export_dir=folder)
    assert (out / "Modelfile").read_text() == "edited"


def test_the_modelfile_restates_the_template_of_a_full_run(taught, tmp_path):
    result = tunewright.export(shutil.copytree(taught, tmp_path / "run"))
    assert (result.export_dir / "Modelfile").read_text() == (
        'FROM .\nTEMPLATE """{{ if .System }}<|im_start|>s{{ .System }}<|im_end|><|im_start|>u{{ else }}<|im_start|>u'
        '{{ end }}{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}<|im_end|><|im_start|>a'
        '{{ else if eq .Role "assistant" }}{{ .Content }}<|im_end|><|im_start|>u{{ end }}{{ end }}"""\n'
        'PARAMETER stop "<|im_end|>"\nPARAMETER num_ctx 4096\n'
    )


@pytest.mark.parametrize(("family", "kind", "most"), [("llama", "f16", 0.01), ("qwen2", "q8_0", 0.2)])
def test_transformers_own_reader_gets_the_model_back_from_gguf(model_folder, tmp_path, family, kind, most):
    pytest.importorskip("gguf")
    adapter = write_adapter(tmp_path / "adapter", model_folder(family))
    tunewright.export(adapter, export_dir=tmp_path / "out", export_format="gguf", export_gguf_type=kind)
    found = stock(tmp_path / "out", gguf_file=f"model-{kind}.gguf")(IDS).logits
    torch.testing.assert_close(found, stock(model_folder(family), adapter)(IDS).logits, atol=most, rtol=0)


def test_gguf_refuses_another_family_before_it_writes(model_folder, tmp_path):
    pytest.importorskip("gguf")
    with pytest.raises(RecipeError, match="not gemma2"):
        tunewright.export(model_folder("gemma2"), export_dir=tmp_path / "out", export_format="gguf")
    assert not (tmp_path / "out").exists()


def assert_llama_cpp_agrees(adapter, out, kind, question, count):
    tunewright.export(adapter, export_dir=out, export_format="gguf", export_gguf_type=kind)
    model = tunewright.load(adapter, precision="fp32", do_sample=False, max_new_tokens=count)
    tokenizer, file = model.chats.encoder.tokenizer, out / f"model-{kind}.gguf"
    text = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, tokenize=False)
    ids, text = tokenizer.encode(text, add_special_tokens=False), text.removeprefix("<s>")
    assert (
        json.loads(subprocess.check_output(["llama-tokenize", "-m", file, "-p", text, "--ids", "--log-disable"])) == ids
    )
    flags = ["-n", str(count), "--temp", "0", "-no-cnv", "--no-display-prompt", "-t", "1", "-c", "256", "--no-warmup"]
    done = subprocess.run(["llama-completion", "-m", file, "-p", text, *flags], capture_output=True, check=True)
    found = done.stdout.decode(errors="replace").replace(" [end of text]", "")
    assert found.strip() == model.chat(question).text.strip() != ""


LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0}
STRETCHED = {"rope_theta": 1e4, "original_max_position_embeddings": 512}


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32, "rope_parameters": STRETCHED | {"rope_type": "yarn", "factor": 8.0}}),
        ("mistral", {"sliding_window": None}),
        ("llama", {"rope_parameters": STRETCHED | LLAMA3, "tie_word_embeddings": False}),
    ],
)
def test_llama_cpp_runs_each_family(tmp_path, family, changes):
    base = tmp_path / "base"
    if family.startswith("qwen"):
        vocabularies.qwen(base, vocabularies.published_template("qwen2_5"))
    else:
        template = vocabularies.published_template("mistral_7b_v0_3")
        vocabularies.mistral(base, "mistral_instruct_tokenizer_240323.model.v3", template)
    sizes = {"vocab_size": 151680, "eos_token_id": 151645} if family.startswith("qwen") else {"vocab_size": 32768}
    tiny.model(family, **sizes, **changes).save_pretrained(base)
    adapter = write_adapter(tmp_path / "adapter", base)
    assert_llama_cpp_agrees(adapter, tmp_path / "out", "f16", "It's 12345 naïve  河水,\n\nisn't it?", 6)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_llama_cpp_runs_a_real_model(tmp_path, kind):
    adapter = write_adapter(tmp_path / "adapter", "HuggingFaceTB/SmolLM2-135M-Instruct", size=0.01)
    assert_llama_cpp_agrees(
        adapter, tmp_path / "out", kind, "What is the capital of France?", 8 if kind == "f16" else 7
    )
