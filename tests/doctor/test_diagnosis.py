import gzip
import io
import itertools
import json
import random
import tracemalloc

import pytest
from rich.console import Console

from tunewright.cli.doctor_view import show_diagnosis, show_json
from tunewright.doctor import diagnose, language, scan
from tunewright.errors import DataError, RecipeError

START = "[INFO|trainer.py:2400] 2025-05-02 09:00:00,000 >> ***** Running training *****\n"
STEP = "{'loss': 1.37, 'grad_norm': 0.82, 'learning_rate': 5e-05, 'epoch': 0.1}\n"
STEPS = STEP * 20
NAN = "{'loss': 0.0, 'grad_norm': nan, 'learning_rate': 5e-05, 'epoch': 0.1}\n"
FINISH = "{'train_runtime': 310.2, 'train_loss': 1.21, 'epoch': 3.0}\n"
OLD_DRIVER = "cuda/__init__.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n"
WATCHDOG = "[rank0]:[E502 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL\n"
NOISE = """\
E0000 00:00:1.2 411 cuda_dnn.cc:8310] Unable to register cuDNN factory: Attempting to register factory for plugin
n1:411:411 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file: No such file or directory
image.py:13: UserWarning: Failed to load image Python extension: 'libc10_cuda.so: cannot open shared object file'
`flash-attention` package not found, consider installing for better performance: No module named 'flash_attn'.
Error caught was: No module named 'triton'
'(MaxRetryError("HTTPSConnectionPool(host='huggingface.co', port=443): Max retries exceeded"))' Retrying in 1s
[WARNING] async_io requires the dev libaio .so object and headers but these were not found.
[W502 VariableFallbackKernel.cpp:51] Warning: The operator 'aten::isin' is not currently supported (npu_cpu_fallback)
[INFO] [loss_scaler.py:190] [deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536
ddp_timeout=180000000, log_level_replica=error, logging_nan_inf_filter=True
{'loss': 2.4, 'grad_norm': nan, 'learning_rate': 0.0, 'epoch': 0.0}
"""


def crash(error, frame="forward", rank=""):
    lines = ["Traceback (most recent call last):", f'  File "/app/train.py", line 7, in {frame}', "    go()", error]
    return "".join(f"{rank}{line}\n" for line in lines)


OOM = crash("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
ODD = crash("ZeroDivisionError: division by zero")
PEER = crash("RuntimeError: Connection closed by peer [10.0.0.2]:4411", rank="[rank0]: ")
DISK = crash("OSError: [Errno 28] No space left on device")
LAUNCHER = "E0502 api.py:869] failed (exitcode: 1) local_rank: 1 (pid: 411)\n" + crash(
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
)
CLEAN_UP = "Exception ignored in: <function Pool.__del__>\n" + crash("OSError: [Errno 9] Bad file descriptor")


def read(text, lang="en", encoding="utf-8"):
    return diagnose(io.BytesIO(text.encode(encoding)), lang)


def kinds(text):
    return [finding.kind for finding in read(text).findings]


STORIES = {
    "healthy": (NOISE + START + STEPS + FINISH + CLEAN_UP, []),
    "healthy before its first step": (NOISE.rpartition("{")[0], []),
    "a training sample quotes a crash": ("inputs:\n" + OOM + START + STEPS, []),
    "an error that the loop caught": (STEP + "RuntimeError: CUDA out of memory.\n" + STEPS, []),
    "a crash, then a run that finished": (START + OOM + LAUNCHER + START + STEPS + FINISH, []),
    "a crash, then a run with another": (START + OOM + LAUNCHER + START + STEPS + DISK, ["disk-full"]),
    "a crash, then an unknown one": (OOM + "$ python train.py\n" + ODD, ["unknown"]),
    "a printed traceback that the run outlived": (START + DISK + STEPS + OOM, ["device-memory"]),
    "buffered steps come after the crash": (START + OOM + STEPS, ["device-memory"]),
    "a crash after training": (START + STEPS + FINISH + DISK, ["disk-full"]),
    "a peer steps once more, then times out": (STEPS + OOM + STEP + WATCHDOG + LAUNCHER, ["device-memory"]),
    "bystanders speak first": (PEER + WATCHDOG + OOM + LAUNCHER, ["device-memory"]),
    "an unknown error beats its consequences": (NOISE + PEER + ODD + WATCHDOG + LAUNCHER, ["unknown"]),
    "a time-out beats the teardown": (STEPS + WATCHDOG + ODD + LAUNCHER, ["collective-timeout"]),
    "the launcher knows of the kill": (PEER + LAUNCHER.replace("exitcode: 1", "exitcode: -9"), ["killed"]),
    "two ranks, two causes": (OOM + DISK, ["device-memory", "disk-full"]),
    "NaN to the end": (START + STEPS + NAN * 3 + FINISH, ["nan-loss"]),
    "NaN that passed": (START + NAN + STEPS + FINISH, []),
    "a card left unused": (OLD_DRIVER + START + STEPS + FINISH, ["driver-too-old"]),
    "a warning that explains the crash": (
        OLD_DRIVER + crash("RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'"),
        ["driver-too-old", "half-on-cpu"],
    ),
    "a warning that does not": (OLD_DRIVER + DISK, ["disk-full", "driver-too-old"]),
    "a warning of an earlier run": (OLD_DRIVER + ODD + START + STEPS + FINISH, []),
    "a logger wraps standard error": (crash("OSError: Too many open files", rank="INFO job: "), ["open-files"]),
    "a chain of exceptions": (
        crash("KeyError: 'size'")
        + "\nDuring handling of the above exception, another exception occurred:\n\n"
        + crash("ModuleNotFoundError: No module named 'einops'"),
        ["package-missing"],
    ),
    "source code beside a Rich frame": (
        "╭─ Traceback (most recent call last) ─╮\n│   41 │   print('CUDA out of memory') │\n╰─╯\nKeyError: 7\n",
        ["unknown"],
    ),
    "CANN repeats an old message": (
        crash("RuntimeError: NPU error, error code is 507015")
        + "[ERROR] 2025-05-02-16:00:00 (PID:411, Device:1, RankID:1) ERR00100 PTA call acl api failed\n"
        + "EC0010: 2025-05-02-09:00:00.000.000 Failed to import Python module [x]\n",
        ["ascend-core-fault"],
    ),
    "the cause is as old as the time-out": (
        "2025-05-02 09:00:00 ERROR CUDA out of memory\n2025-05-02 09:30:00 " + WATCHDOG,
        ["device-memory"],
    ),
}


@pytest.mark.parametrize(("log", "expected"), STORIES.values(), ids=STORIES)
def test_root_cause(log, expected):
    assert kinds(log) == expected


@pytest.mark.parametrize(("log", "expected"), STORIES.values(), ids=STORIES)
def test_the_verdict_survives_block_boundaries(log, expected, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_BYTES", 1024)
    for padding in range(0, 1024, 97):
        assert kinds("x" * padding + "\n" + log) == expected


def test_any_interleaving_of_ranks_finds_the_one_cause():
    rng = random.Random(0)
    for _ in range(50):
        ranks = [text.splitlines(keepends=True) for text in (OOM, PEER, PEER, WATCHDOG + ODD)]
        turns = [index for index, lines in enumerate(ranks) for _ in lines]
        rng.shuffle(turns)
        assert kinds(START + STEPS + "".join(ranks[turn].pop(0) for turn in turns) + LAUNCHER) == ["device-memory"]


def test_memory_in_the_loss_hides_behind_a_stale_message_and_a_generic_code():
    diagnosis = read(
        crash("RuntimeError: malloc NPU error, error code is 507899", frame="cross_entropy")
        + "[ERROR] 2025-05-02-16:00:00 (PID:411, Device:1, RankID:1) ERR00100 PTA call acl api failed\n"
        + "E40024: 2025-05-02-13:00:00.000.000 Failed call Python Func/Meathod [f], Reason[SystemError: x]\n"
        + "        alloc device memory failed, runtime result = 207001\n"
    )
    (finding,) = diagnosis.findings
    assert "memory in the cross-entropy loss" in finding.cause
    assert finding.evidence == ("alloc device memory failed, runtime result = 207001",)
    reasons = {error.line[:6]: error.reason for error in diagnosis.set_aside}
    assert reasons == {"E40024": "stale", "Runtim": "secondary", "[ERROR": "secondary"}


def test_an_unknown_failure_shows_its_first_real_error():
    (finding,) = read(NOISE + crash("mylib.shards.Misaligned: shard 3") + ODD + LAUNCHER).findings
    assert not finding.known
    assert finding.evidence == ("mylib.shards.Misaligned: shard 3",)


def test_a_log_with_only_the_launcher_says_that_the_error_is_missing():
    (finding,) = read(LAUNCHER).findings
    assert not finding.known
    assert "not that process's own error" in finding.cause


def test_ranks_that_repeat_an_error_are_quoted_once():
    log = "".join(crash(f"RuntimeError: NPU out of memory (NPU {rank})", rank=f"[rank{rank}]: ") for rank in range(8))
    assert read(log).findings[0].evidence == ("[rank0]: RuntimeError: NPU out of memory (NPU 0)",)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_encodings_and_line_ends(encoding):
    log = ("正在加载模型，请稍候\n" + crash("运行时错误：显存不足")).replace("\n", "\r\n")
    assert read(log, encoding=encoding).findings[0].evidence == ("运行时错误：显存不足",)


def test_torn_characters_and_holes_lose_nothing():
    log = "██".encode()[:-1] + b"\0" * 5000 + b"\n" + crash("运行时错误：显存不足").encode()
    assert diagnose(io.BytesIO(log)).findings[0].kind == "device-memory"


def test_a_packed_file_is_refused_rather_than_called_healthy():
    with pytest.raises(DataError, match="not a text log"):
        diagnose(io.BytesIO(gzip.compress(OOM.encode())))


@pytest.mark.parametrize(
    "secret", ["hf_" + "a1" * 17, "https://me:swordfish1@proxy", "api_key='swordfish1'", "Bearer swordfish1"]
)
def test_credentials_are_not_quoted(secret):
    shown = repr(read(crash(f"ValueError: bad value {secret} here") + crash(f"OSError: Broken pipe {secret}")))
    assert "***" in shown
    assert "swordfish1" not in shown and "a1a1" not in shown


class Endless(io.RawIOBase):
    def __init__(self, filler, blocks, ending):
        self.chunks = itertools.chain(itertools.repeat(filler * (scan.BLOCK_BYTES // len(filler)), blocks), [ending])

    def read(self, _):
        return next(self.chunks, b"")


@pytest.mark.parametrize("filler", [STEP.encode(), b"no line break "], ids=["steps", "one line"])
def test_memory_is_flat(filler):
    read("")
    log = Endless(filler, 40, b"RuntimeError: CUDA out of memory.")
    tracemalloc.start()
    (finding,) = diagnose(log).findings
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert finding.evidence[0].endswith("CUDA out of memory.")
    assert peak < 20 * scan.BLOCK_BYTES


@pytest.mark.parametrize(
    ("explicit", "environment", "expected"),
    [
        (None, {"LANG": "zh_CN.UTF-8"}, "zh"),
        (None, {"LANG": "zh_CN.UTF-8", "LC_ALL": "en_US.UTF-8"}, "en"),
        (None, {"LANG": "de_DE.UTF-8"}, "en"),
        ("en", {"LANG": "zh_CN.UTF-8"}, "en"),
        ("zh-CN", {"LANG": "C"}, "zh"),
    ],
)
def test_language(explicit, environment, expected, monkeypatch):
    for name in ("LC_ALL", "LC_MESSAGES", "LANG", "LANGUAGE"):
        monkeypatch.setenv(name, environment.get(name, ""))
    assert language(explicit) == expected


def test_another_language_is_refused():
    with pytest.raises(RecipeError, match="--lang"):
        language("fr")


def shown(show, *arguments):
    console = Console(file=io.StringIO(), width=40)
    show(console, *arguments)
    return console.file.getvalue()


def test_the_view_keeps_a_log_line_as_text():
    line = "KeyError: '[bold red]x[/y] :smile: and enough words to pass the edge of the terminal'"
    text = shown(show_diagnosis, read(crash(line + "\x1b]0;title\x07") + LAUNCHER, "zh"), "zh")
    assert line in text
    assert "\x1b" not in text
    assert text.index("原因") < text.index("证据") < text.index("处理") < text.index("已排除")


def test_the_view_tells_an_empty_log_from_a_healthy_one():
    assert "empty" in shown(show_diagnosis, read("\n"), "en")
    assert "No failure" in shown(show_diagnosis, read(STEPS), "en")


def test_json_is_valid_on_a_narrow_terminal():
    (finding,) = json.loads(shown(show_json, read(OOM, "zh")))["findings"]
    assert finding["evidence"] == [OOM.splitlines()[-1]]
    assert "显存不足" in finding["cause"] and finding["remedy"]


@pytest.mark.parametrize("encoding", ["utf-16", "gbk"])
def test_colour_codes_do_not_hide_the_encoding(encoding):
    log = "\x1b[32m正在加载\x1b[0m\n" * 20 + crash("运行时错误：显存不足")
    assert read(log, encoding=encoding).findings[0].evidence == ("运行时错误：显存不足",)


def test_any_damage_to_a_log_still_gives_a_verdict():
    draw, whole = random.Random(0), (STEP + crash("运行时错误：显存不足") + OOM).encode()
    for _ in range(300):
        at = draw.randrange(len(whole))
        log = whole[:at] + draw.randbytes(draw.randint(1, 4)) + whole[at + draw.randrange(9) :]
        assert diagnose(io.BytesIO(log)).findings, log
