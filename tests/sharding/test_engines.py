"""Two real processes learn what one does, on each engine and with each stock DeepSpeed file."""

import json
import os
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import CPUOffloadPolicy

import tunewright
from tests import oracle, tiny
from tests.ascend.installing import installer, use_the_vendors_scaler
from tests.ranks import run_on_ranks
from tunewright.data import prepare_data
from tunewright.devices import open_device
from tunewright.training.engines import fsdp as fsdp_engine

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("engines")]

STAGES = ["z0", "z2", "z2_offload", "z3", "z3_offload"]
METHODS = ["lora", "full"]
OTHERS = {
    "moe": {"family": "qwen3_moe", "finetuning_type": "full", "sharding": "zero3"},
    "padded": {"family": "lfm2", "finetuning_type": "full", "fsdp": "full_shard"},
    "freeze": {"family": "qwen2", "finetuning_type": "freeze", "sharding": "zero3", "gradient_checkpointing": True},
    "freeze2": {"family": "qwen2", "finetuning_type": "freeze", "sharding": "zero2"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def job(folder, model_folder):
    """Thirteen samples at six a step: the last step leaves one rank with none. Micro-batch counts differ too."""
    tiny.write_sharegpt(folder / "data", tiny.conversations(13))
    adapter = oracle.write_random_adapter(model_folder(), folder / "adapter")

    def build(name, method="lora", ranks=2, family="llama", **settings):
        method = settings.pop("finetuning_type", method)
        return {
            "model_name_or_path": str(model_folder(family)),
            "finetuning_type": method,
            "adapter_name_or_path": str(adapter) if method == "lora" else None,
            "dataset": "chat",
            "eval_dataset": "chat",
            "dataset_dir": str(folder / "data"),
            "output_dir": str(folder / name),
            "per_device_train_batch_size": 6 // ranks,
            "micro_batch_tokens": 230,
            "max_steps": 4,
            "learning_rate": 1e-2,
            "adam_epsilon": 1e-2,
            "weight_decay": 0.1,
            "max_grad_norm": 0.5,
            "logging_steps": 1,
            "save_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "precision": "fp32",
            "use_cpu": True,
            "ddp_timeout": 120,
        } | settings

    return build


def stock(stage):
    return f"examples/deepspeed/ds_{stage}_config.json"


@contextmanager
def overflow_on_rank_1():
    """In the second step, by a gradient that the scale cannot hold."""
    from tunewright.training.step import Stepper

    def accumulate(self, share, step, baseline, real=Stepper.accumulate):
        def forward(*arguments, real=self.engine.forward):
            log_probs = real(*arguments)
            if step == 1 and os.environ["RANK"] == "1":
                log_probs.register_hook(lambda grad: grad * 1e9)
            return log_probs

        with patch.object(self.engine, "forward", forward):
            return real(self, share, step, baseline)

    # DeepSpeed refuses fp16 on a CPU that only emulates it.
    emulated = "deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported"
    with (
        patch.object(Stepper, "accumulate", accumulate),
        patch(emulated, lambda _: True) if "deepspeed" in sys.modules else nullcontext(),
    ):
        yield


@contextmanager
def overflow_on_a_saturating_chip():
    """Its gradients stay finite, and only the flag of rank 1's chip knows."""
    with pytest.MonkeyPatch.context() as monkeypatch, installer(monkeypatch) as install, overflow_on_rank_1():
        torch_npu = install("910A")
        use_the_vendors_scaler(torch_npu, monkeypatch)
        monkeypatch.setattr(fsdp_engine, "CPUOffloadPolicy", lambda pin_memory: CPUOffloadPolicy(pin_memory=False))
        with torch_npu.chip:
            yield open_device()


@contextmanager
def slow_data():
    """Rank 0 prepares it for longer than the job's ddp_timeout."""

    def prepare(*arguments, real=prepare_data, **keywords):
        time.sleep(9 if os.environ["RANK"] == "0" else 0)
        return real(*arguments, **keywords)

    with patch("tunewright.workflows.job.prepare_data", prepare):
        yield


def overflowing(job, engine, name=None):
    settings = {"precision": "fp16", "loss_scale": 64, "save_steps": 1, "max_steps": 3, "engine": engine}
    return job(f"{name or engine}-overflow", "full", deepspeed=stock("z3_offload"), **settings)


@pytest.fixture(scope="module")
def alone(job, folder):
    def run(name, *arguments, **settings):
        if not (folder / f"alone-{name}").exists():
            tunewright.train(job(f"alone-{name}", *arguments, ranks=1, **settings))
        return folder / f"alone-{name}"

    return run


def jobs_for(engine, job, folder):
    jobs = [job(f"{engine}-{m}-{s}", m, deepspeed=stock(s), engine=engine) for m in METHODS for s in STAGES]
    for method in METHODS:
        start = folder / f"{engine}-{method}-z3/checkpoint-2"
        jobs += [
            job(
                f"{engine}-{method}-resumed", method, deepspeed=stock("z3"), engine=engine, resume_from_checkpoint=start
            )
        ]
        jobs += [job(f"{engine}-{method}-bf16", method, deepspeed=stock("z2"), engine=engine, precision="bf16")]
    return [*jobs, (overflowing(job, engine), f"{__name__}:overflow_on_rank_1")]


@pytest.fixture(scope="module")
def fsdp(job, folder, alone):
    jobs = jobs_for("fsdp", job, folder) + [job(name, **settings) for name, settings in OTHERS.items()]
    jobs.append((overflowing(job, "fsdp", "ascend"), f"{__name__}:overflow_on_a_saturating_chip"))
    jobs.append((job("slow-data", ddp_timeout=8), f"{__name__}:slow_data"))
    start = alone("full", "full") / "checkpoint-2"
    run_on_ranks([*jobs, job("widened", "full", sharding="zero2", resume_from_checkpoint=start)], folder)


@pytest.fixture(scope="module")
def deepspeed(job, folder):
    run_on_ranks(jobs_for("deepspeed", job, folder), folder)


@pytest.fixture(params=["fsdp", "deepspeed"])
def engine(request):
    request.getfixturevalue(request.param)
    return request.param


def weights(run):
    (path,) = (path for path in Path(run).glob("*model.safetensors"))
    return load_file(path)


def log(run, name):
    return [
        entry[name] for entry in json.loads((run / "trainer_state.json").read_text())["log_history"] if name in entry
    ]


def assert_same_learning(run, expected, tolerance=1e-4):
    for name in "loss", "grad_norm", "eval_loss":
        assert log(run, name) == pytest.approx(log(expected, name), rel=tolerance)
    start, ends = weights(expected / "checkpoint-2"), (weights(run), weights(expected))
    oracle.assert_same(*ends, tolerance)
    oracle.assert_same(*({name: end[name] - start[name] for name in start} for end in ends), tolerance * 20)


@pytest.mark.parametrize("stage", [*STAGES, "resumed"])
@pytest.mark.parametrize("method", METHODS)
def test_two_ranks_learn_what_one_does(engine, method, stage, folder, alone):
    assert_same_learning(folder / f"{engine}-{method}-{stage}", alone(method, method))


@pytest.mark.parametrize("method", METHODS)
def test_bf16_follows_the_same_curve(engine, method, folder, alone):
    assert log(folder / f"{engine}-{method}-bf16", "loss") == pytest.approx(
        log(alone(method, method), "loss"), rel=0.01
    )


def test_an_overflow_on_one_rank_skips_the_step_on_all(engine, folder):
    assert_second_step_skipped(folder / f"{engine}-overflow")


def test_it_does_on_a_chip_that_saturates_too(fsdp, folder):
    assert_second_step_skipped(folder / "ascend-overflow")


def assert_second_step_skipped(run):
    first, second, third = (weights(run / f"checkpoint-{step}") for step in (1, 2, 3))
    assert len(log(run, "grad_norm")) == 2
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not any(torch.equal(second[name], third[name]) for name in first)


@pytest.mark.parametrize("name", OTHERS)
def test_other_families_and_methods(name, fsdp, folder, alone):
    assert_same_learning(folder / name, alone(name, **OTHERS[name]))


def test_a_checkpoint_resumes_on_another_number_of_ranks(fsdp, folder, job, alone):
    checkpoint = folder / "fsdp-full-z3/checkpoint-2"
    assert len(list(checkpoint.glob("optimizer-*-of-00002.safetensors"))) == 2
    assert_same_learning(alone("narrowed", "full", resume_from_checkpoint=checkpoint), alone("full", "full"))
    assert_same_learning(folder / "widened", alone("full", "full"))


def test_preparing_data_may_outlast_ddp_timeout(fsdp, folder, alone):
    assert_same_learning(folder / "slow-data", alone("lora", "lora"))


def test_offload_works_in_one_process(job, folder, alone):
    try:
        assert_same_learning(alone("offloaded", "full", deepspeed=stock("z3_offload")), alone("full", "full"))
    finally:
        torch.distributed.destroy_process_group()
