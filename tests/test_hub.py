"""Both hubs' real clients, against a server of our own on the loopback address."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import pytest

from tunewright.errors import RecipeError
from tunewright.hub import adapter_folder, model_folder
from tunewright.hub.question import Question
from tunewright.recipe import ModelSettings

SMALL = {"config.json": "{}", "tokenizer.json": "{}", "tokenizer_config.json": "{}", "chat_template.jinja": "x"}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})
HEADER = json.dumps({"w": {"dtype": "U8", "shape": [7], "data_offsets": [0, 7]}})
TENSORS = len(HEADER).to_bytes(8, "little").decode() + HEADER + "weights"
WEIGHTS = dict.fromkeys(SHARDS, TENSORS) | {"model.safetensors.index.json": INDEX}
SPARE = ["pytorch_model.bin", "consolidated.safetensors", "model.fp16.safetensors", "onnx/model.onnx"]
SPARE += ["onnx/config.json", "original/tokenizer.model", "training_args.bin", "README.md", "modeling_own.py"]
TOKEN = "hf_NotARealToken"


class Hub(BaseHTTPRequestHandler):
    """The requests of each client for a list of files and for one file."""

    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.stalled:
            self.server.released.wait(30)
            return None
        url = urlparse(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        route = url.path.removeprefix("/api/v1/models").removeprefix("/api/models")
        if route.count("/") < 3:
            return self.send(404, "{}")
        owner, repository, action, *rest = route.strip("/").split("/")
        name = f"{owner}/{repository}"
        revisions = self.server.repositories.get(name)
        if revisions is None:
            return self.send(404, "{}", {"X-Error-Code": "RepoNotFound"})
        if name == "team/gated" and (action == "resolve" or "FilePath" in query) and TOKEN not in str(self.headers):
            return self.send(403, "{}", {"X-Error-Code": "GatedRepo"})
        commits = {hashlib.sha1(repr(files).encode()).hexdigest(): files for files in revisions.values()}
        revision = query.get("Revision") or rest[0]
        files = (revisions | commits).get("main" if revision == "master" else revision)
        if files is None:
            return self.send(404, "{}", {"X-Error-Code": "RevisionNotFound"})
        commit = next(commit for commit in commits if commits[commit] == files)
        digests = {path: hashlib.sha256(text.encode()).hexdigest() for path, text in files.items()}
        if action == "revision":
            answer = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        elif action == "tree":
            answer = [{"type": "file", "path": p, "size": len(files[p]), "oid": digests[p][:40]} for p in files]
        elif rest == ["files"]:
            listed = [{"Type": "blob", "Path": p, "Size": len(files[p]), "Sha256": digests[p]} for p in files]
            answer = {"Code": 200, "Success": True, "Data": {"Files": listed}}
        else:
            path = query.get("FilePath") or "/".join(rest[1:])
            return self.send(200, files[path], {"X-Repo-Commit": commit, "ETag": f'"{digests[path][:40]}"'})
        return self.send(200, json.dumps(answer))

    do_HEAD = do_GET

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


# The clients read their environment as they are imported, so each call gets a new process.
CLIENT = """
import json, sys
from tunewright.errors import RecipeError
from tunewright.hub import adapter_folder, look_ahead, model_folder
from tunewright.recipe import ModelSettings

for name, need, keys in json.loads(sys.argv[1]):
    settings = ModelSettings(model_name_or_path=name, **keys)
    try:
        if need != "adapter":
            look_ahead(settings)
        weights = need == "weights"
        print(adapter_folder(name, settings) if need == "adapter" else model_folder(settings, weights=weights))
    except RecipeError as error:
        print(str(error).replace("\\n", " "))
assert "torch" not in sys.modules
"""


@pytest.fixture(params=["huggingface", "modelscope"])
def hub(request, tmp_path):
    if request.param == "modelscope":
        pytest.importorskip("modelscope_hub")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.stalled, server.released = [], False, threading.Event()
    server.token_key = "ms_hub_token" if request.param == "modelscope" else "hf_hub_token"
    server.repositories = {
        "team/model": {"main": SMALL | WEIGHTS | dict.fromkeys(SPARE, "x"), "v1": SMALL | {"pytorch_model.bin": "old"}},
        "team/gated": {"main": SMALL},
        "team/gguf": {"main": {"model.gguf": "x"}},
        "team/adapter": {"main": dict.fromkeys(["adapter_config.json", "adapter_model.safetensors", *SPARE], TENSORS)},
    }
    address = f"http://127.0.0.1:{server.server_port}"
    environment = {
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "HF_ENDPOINT": address,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "MODELSCOPE_ENDPOINT": address,
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
        "USE_MODELSCOPE_HUB": str(int(request.param == "modelscope")),
    }

    def ask(*calls, **variables):
        command = [sys.executable, "-c", CLIENT, json.dumps(calls)]
        done = subprocess.run(command, env=environment | variables, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert TOKEN not in done.stdout + done.stderr
        server.stderr = done.stderr
        return done.stdout.splitlines()

    server.ask = ask
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def files_in(folder):
    assert Path(folder).is_dir(), folder
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.slow
def test_fetches_only_what_is_needed_and_then_lives_off_the_cache(hub):
    [folder] = hub.ask(("team/model", "tokenizer", {}))
    assert files_in(folder) == set(SMALL)
    assert hub.ask(("team/model", "weights", {})) == [folder]
    assert files_in(folder) == set(SMALL | WEIGHTS)
    assert len(hub.stderr.splitlines()) <= 1  # ModelScope logs a line; neither draws a bar

    hub.requests.clear()
    calls = [("team/model", "tokenizer", {}), ("team/model", "weights", {}), ("team/model", "tokenizer", {})]
    assert hub.ask(*calls) == [folder] * 3
    assert len(hub.requests) == 1

    hub.repositories["team/model"]["main"]["chat_template.jinja"] = "mended"
    [folder] = hub.ask(("team/model", "weights", {}))
    assert (Path(folder) / "chat_template.jinja").read_text() == "mended"

    hub.stalled = True
    assert hub.ask(*calls) == [folder] * 3


@pytest.mark.slow
def test_honours_revision_cache_dir_token_and_trust(hub, tmp_path):
    old, trusted, gated, adapter = hub.ask(
        ("team/model", "weights", {"model_revision": "v1", "cache_dir": str(tmp_path / "elsewhere")}),
        ("team/model", "tokenizer", {"trust_remote_code": True}),
        ("team/gated", "tokenizer", {hub.token_key: TOKEN}),
        ("team/adapter", "adapter", {"model_revision": "v1"}),
    )
    assert files_in(old) == {*SMALL, "pytorch_model.bin"}
    assert Path(old).is_relative_to(tmp_path / "elsewhere")
    assert files_in(trusted) == {*SMALL, "modeling_own.py"}
    assert files_in(gated) == set(SMALL)
    assert files_in(adapter) == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.slow
def test_failures_name_the_key(hub):
    unknown, gated, revision, gguf, adapter = hub.ask(
        ("team/mistyped", "weights", {}),
        ("team/gated", "tokenizer", {}),
        ("team/model", "weights", {"model_revision": "v9"}),
        ("team/gguf", "weights", {}),
        ("saves/run", "adapter", {}),
    )
    assert unknown.startswith("model_name_or_path: team/mistyped is not a folder here")
    assert gated.startswith("model_name_or_path: team/gated is gated") and hub.token_key in gated
    assert "model_revision" in revision and "v9" in revision
    assert gguf.startswith("model_name_or_path: team/gguf") and "none of the files" in gguf
    assert adapter.startswith("adapter_name_or_path: saves/run is not a folder here")


@pytest.mark.slow
@pytest.mark.parametrize("hub", ["huggingface"], indirect=True)
def test_a_cache_without_weights_does_not_pass_for_a_whole_one(hub):
    calls = [("team/model", "tokenizer", {}), ("team/model", "weights", {})]
    [folder] = hub.ask(calls[0])
    hub.requests.clear()
    small, whole = hub.ask(*calls, HF_HUB_OFFLINE="1")
    assert (small, hub.requests) == (folder, [])
    assert whole.startswith("model_name_or_path: team/model is neither a folder nor all in the cache.")
    hub.stalled = True
    hub.released.set()  # so that it hangs up at once
    small, whole = hub.ask(*calls)
    assert small == folder
    assert "cannot be reached" in whole and "HF_ENDPOINT" in whole


def local(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return ModelSettings(model_name_or_path=str(folder))


def test_a_local_folder_is_used_as_it_is(tmp_path, monkeypatch):
    assert model_folder(local(tmp_path, SMALL | WEIGHTS), weights=True) == tmp_path
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    assert model_folder(ModelSettings(model_name_or_path=f"~/{tmp_path.name}"), weights=True) == tmp_path


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({}, "has no config.json"),
        (SMALL, "has no weights"),
        ({"adapter_config.json": "{}"}, "belongs under adapter_name_or_path"),
        (SMALL | {"model.safetensors.index.json": INDEX, SHARDS[0]: "x"}, f"lacks the shard {SHARDS[1]}"),
        (SMALL | {SHARDS[0]: "x"}, "lacks the index"),
        (SMALL | WEIGHTS | {"model.safetensors.index.json": "{"}, "damaged"),
        (SMALL | WEIGHTS | {SHARDS[1]: TENSORS[:-1]}, f"cut-off or damaged {SHARDS[1]}"),
        (SMALL | {"model.safetensors": ""}, "cut-off or damaged model.safetensors"),
        (SMALL | {"model.safetensors": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
    ],
)
def test_a_folder_that_cannot_serve_is_explained(tmp_path, files, fault):
    with pytest.raises(RecipeError, match=f"^model_name_or_path: .*{fault}"):
        model_folder(local(tmp_path, files), weights=True)


@pytest.mark.parametrize("name", ["/no/such/model", "./model", "saves/qwen/lora", "模型/qwen", "x" * 300])
def test_a_missing_folder_is_not_looked_for_on_a_hub(name):
    settings = ModelSettings(model_name_or_path=name)
    with pytest.raises(RecipeError, match=r"^model_name_or_path: there is no folder"):
        model_folder(settings, weights=False)
    with pytest.raises(RecipeError, match=r"^adapter_name_or_path: there is no folder"):
        adapter_folder(name, settings)


def test_a_question_is_asked_at_once_and_may_be_answered_after_a_wait_has_ended():
    asked, released = threading.Event(), threading.Event()
    question = Question(lambda: (asked.set(), released.wait(30), "answer")[-1])
    assert asked.wait(30)
    assert isinstance(question.answer(0), TimeoutError)
    released.set()
    assert question.answer(30) == "answer"
