"""Media as people really save and name them, and each fault by its row."""

import base64
import io
import os
import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from PIL import ExifTags, Image
from transformers import AutoTokenizer

from tests.vision import seeing
from tests.vision.seeing import chat, noise
from tunewright.data.cache import tokenizing
from tunewright.data.conversation import Conversation
from tunewright.data.encoding import load_encoder
from tunewright.data.media import image_uri, images, processing, videos
from tunewright.data.media.sizes import Area, Sampling
from tunewright.data.sample import Medium
from tunewright.errors import DataError, RecipeError
from tunewright.recipe import read_recipe
from tunewright.workflows.data import inspect_data

ANY_AREA = Area(1, 10**8)


def encoder_of(mapping):
    recipe = read_recipe(mapping)
    return load_encoder(recipe.model, recipe.encoding)


def quarters():
    """Four flat colours, which JPEG keeps, and which no turn or flip leaves as they were."""
    colours = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [240, 240, 240]]], np.uint8)
    return Image.fromarray(colours).resize((96, 64), Image.Resampling.NEAREST)


def assert_looks_like(file, expected):
    actual = images.read_image(str(file), ANY_AREA)
    assert actual.mode == "RGB"
    assert actual.size == images.image_size(str(file), ANY_AREA) == expected.size
    assert np.abs(np.asarray(actual, float) - np.asarray(expected.convert("RGB"))).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize(("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (6, "ROTATE_90"), (8, "ROTATE_270")])
def test_exif_rotation(suffix, orientation, stored, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    quarters().transpose(Image.Transpose[stored]).save(tmp_path / f"x.{suffix}", exif=exif)
    assert_looks_like(tmp_path / f"x.{suffix}", quarters())


def test_grey_cmyk_deep_and_transparent_files(tmp_path):
    grey, on_white = quarters().convert("L"), quarters()
    on_white.paste("white", (0, 0, 48, 32))
    clear = quarters().convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 48, 32))
    cases = {
        "grey.jpg": (grey, grey),
        "print.jpg": (quarters().convert("CMYK"), quarters()),
        "scan.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey),
        "clear.png": (clear, on_white),
        "clear.gif": (clear, on_white),
        "clear_grey.png": (clear.convert("LA"), on_white.convert("L")),
    }
    for name, (saved, seen) in cases.items():
        saved.save(tmp_path / name)
        assert_looks_like(tmp_path / name, seen)


@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_the_tokens_from_a_header_are_those_of_the_pixels(family, job, prepare, tmp_path):
    chance, rows = random.Random(family), []
    sizes = [(1, 1), (3, 900), (9000, 2), *((chance.randint(20, 700), chance.randint(20, 700)) for _ in range(8))]
    for number, size in enumerate(sizes):
        Image.new("RGB", size, "red").save(tmp_path / f"{number}.jpg")
        rows.append(chat("<image>", "A", images=f"{number}.jpg"))
    mapping = job(family, rows, image_max_pixels=128 * 128, image_min_pixels=48 * 48)
    encoder = encoder_of(mapping)
    for size, (sequence,) in zip(sizes, prepare(mapping).train, strict=True):
        [placed] = sequence.media
        inputs = encoder.media.pixels(placed).inputs  # which refuses a length that differs
        if "image_grid_thw" in inputs:
            assert inputs["image_grid_thw"].prod() == 4 * (placed.end - placed.start)
            assert min(size) < 20 or 0.6 * 48**2 < 8**2 * inputs["image_grid_thw"].prod() < 1.4 * 128**2


def test_every_spelling_of_a_row_gives_the_same_inputs(job, prepare, tmp_path):
    (tmp_path / "sub").mkdir()
    noise(64, 32).save(tmp_path / "sub" / "图\u30001.png")
    content = (tmp_path / "a.png").read_bytes()
    uri = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    see, say = ({"type": "text", "text": text} for text in ("See ", " and say"))
    rows = [
        chat("See <image> and say", "A", images=["a.png"]),
        chat("See <image> and say", "A", Image="sub\\图\u30001.png"),
        chat("See <image> and say", "A", images='["a.png"]', videos=[]),
        chat("See <image> and say", "A", images="['a.png']", videos=""),
        chat([see, {"type": "image_url", "image_url": {"url": uri}}, say], "A"),
        chat([see, {"type": "image", "image": f"file://{tmp_path}/a.png"}, say], "A"),
        chat([see, {"type": "image", "text": None}, say], "A", images=["a.png"]),
        {"instruction": "See <image> and say", "output": "A", "images": [{"path": "a.png", "bytes": None}]},
    ]
    embedded = {"prompt": "See <image> and say", "answer": "A", "image": {"bytes": content, "path": "gone.png"}}
    pq.write_table(pa.Table.from_pylist([embedded]), tmp_path / "rows.parquet")
    mapping = job(rows=rows)
    samples = prepare(mapping | {"dataset": f"{mapping['dataset']},{tmp_path}/rows.parquet"}).train
    encoder = encoder_of(mapping)
    asked = Conversation(rows[0]["messages"][:1], media=(Medium("image", (image_uri(noise(64, 32)),)),))
    expected = encoder.generation_inputs([encoder.prompt(asked)])
    assert len(samples) == len(rows) + 1
    for (sequence,) in samples:
        np.testing.assert_equal(encoder.generation_inputs([sequence.prefix(sequence.labelled.argmax())]), expected)


def test_media_dir_comes_first_and_the_cache_follows_the_files(job, prepare, tmp_path):
    def tokens(**settings):
        [placed] = prepare(job(rows=[chat("<image>", "A", images=["a.png"])], **settings)).train[0][0].media
        return placed.end - placed.start

    (tmp_path / "other").mkdir()
    assert tokens() == tokens(media_dir=tmp_path / "other") == 8
    noise(32, 48).save(tmp_path / "other" / "a.png")
    assert tokens(media_dir=tmp_path / "other") == 6
    assert tokens(tokenized_path=tmp_path / "kept") == 8
    noise(64, 64).save(tmp_path / "a.png")
    assert tokens() == tokens(tokenized_path=tmp_path / "kept") == 16


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<image>", "A", images=["absent.png"]), r"no such image .*absent\.png"),
        (chat("<image>", "A", images=["."]), "no such image"),
        (chat("<image>", "A", images=["cut.jpg"]), r"damaged.*cut\.jpg"),
        (chat("<image>", "A", images=["rows.jsonl"]), "unknown type"),
        (chat("<image>", "A", images=["vast.png"]), r"limit of 80,000,000 pixels: .*vast\.png"),
        (chat("<image>", "A", images=["long.png"]), r"do not fit cutoff_len .*: 258 tokens"),
        (chat("<image>", "A", images=["https://pictures.invalid/a.png"]), "web address"),
        (chat("<image>", "A", images=[7]), "not a path"),
        (chat("<image><image>", "A", images=["a.png"]), "2 <image> in the text and 1 under images"),
        (chat("Q", "A", images=["a.png"]), "0 <image> in the text and 1 under images"),
        (chat("<video>", "A"), "1 <video> in the text and 0 under videos"),
        (chat("<video>", "A", videos=["rows.jsonl"]), "a video that is damaged"),
        (chat("<video>", "A", videos=["cut.avi"]), r"a video that is damaged.*cut\.avi"),
        (chat("<video>", "A", videos=["list.txt"]), "a video that is damaged"),
        (chat("Q", "<image>", images=["a.png"]), "in an answer"),
        (chat("What is <|image_pad|>?", "A"), "spells out"),
        (chat("<|image_pad|><image>", "A", images=["a.png"]), "spells out"),
    ],
)
def test_a_fault_is_named_by_its_row_before_training(row, message, job, prepare, tmp_path):
    whole = io.BytesIO()
    noise(200, 200).save(whole, "JPEG")
    (tmp_path / "cut.jpg").write_bytes(whole.getvalue()[:9000])
    seeing.write_video(tmp_path / "cut.avi", [noise(64, 64, seed) for seed in range(4)])
    os.truncate(tmp_path / "cut.avi", 30_000)
    (tmp_path / "list.txt").write_text("ffconcat version 1.0\nfile v.mkv\n")  # a playlist is not followed
    noise(256, 256).save(tmp_path / "long.png")
    if "vast.png" in row.get("images", ()):
        Image.new("1", (9000, 9000)).save(tmp_path / "vast.png")
    good = chat("<image>", "A", images=["a.png"])
    with pytest.raises(DataError, match=rf"rows\.jsonl \(row 2\): .*{message}"):
        prepare(job(rows=[good, row], cutoff_len=200))


def test_a_rare_fault_costs_only_its_row_until_it_is_mended(job, prepare, tmp_path, caplog):
    mapping = job(rows=[chat("<image>", "A", images=[name]) for name in ["a.png"] * 10 + ["late.png"]])
    assert len(prepare(mapping).train) == 10
    assert "(row 11): no such image" in caplog.text
    noise(32, 32).save(tmp_path / "late.png")
    assert len(prepare(mapping).train) == 11


def test_a_file_that_changes_during_a_run_is_named(job, prepare, tmp_path):
    [placed] = prepare(job()).train[0][0].media
    noise(64, 64).save(tmp_path / "a.png")
    with pytest.raises(DataError, match=r"a\.png has changed"):
        encoder_of(job()).media.pixels(placed)


@pytest.mark.parametrize("settings", [{}, {"mask_history": True}, {"train_on_prompt": True}], ids=str)
def test_image_tokens_are_never_cut_or_learned(settings, job, seeing_model):
    chance, folder = random.Random(0), job()["dataset"].removesuffix("rows.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(seeing_model("qwen2_vl"))
    sizes = {f"{folder}a.png": 8, f"{folder}c.png": 15}
    rows = []
    for _ in range(40):
        turns = ["x" * chance.randint(1, 150) for _ in range(2 * chance.randint(1, 3))]
        files = chance.choices(list(sizes), k=chance.randint(1, 3))
        for _ in files:
            turn = 2 * chance.randrange(len(turns) // 2)
            turns[turn] = chance.choice(["<image>{}", "{}<image>", "{0}<image>{0:.0}x"]).format(turns[turn]) + "y" * 40
        rows.append(Conversation(chat(*turns)["messages"], media=tuple(Medium("image", (file,)) for file in files)))
    results = encoder_of(job(cutoff_len=160, **settings)).encode(rows)
    assert sum(bool(result.cut_tokens) for result in results) > 10
    for row, result in zip(rows, results, strict=True):
        [sequence] = result.sample
        assert len(sequence) <= 160
        kept = row.media if settings.get("mask_history") else row.media[: len(sequence.media)]
        assert tuple(placed.medium for placed in sequence.media) == kept
        runs = tokenizer.decode(sequence.ids).split("<|vision_start|>")[1:]
        assert [run.partition("<|vision_end|>")[0] for run in runs] == [
            "<|image_pad|>" * sizes[m.files[0]] for m in kept
        ]
        assert not sequence.labelled[sequence.ids == tokenizer.convert_tokens_to_ids("<|image_pad|>")].any()


@pytest.mark.parametrize(("name", "codec"), [("x.mp4", "mpeg4"), ("x.webm", "libvpx"), ("x.avi", "mpeg4")])
@pytest.mark.parametrize(
    ("fps", "most", "taken"), [(2, 128, [0, 2, 4, 6, 8, 11]), (2, 3, [0, 5, 11]), (0.1, 9, [0, 11])]
)
def test_frames_are_evenly_spaced_within_the_limits(name, codec, fps, most, taken, tmp_path):
    frames = [Image.new("RGB", (128, 64), (20 * number,) * 3) for number in range(12)]
    seeing.write_video(tmp_path / name, frames, codec, "yuv420p")
    files, sampling = [str(tmp_path / name)], Sampling(Area(1, 64 * 32), fps, most)
    read = videos.read_frames(files, videos.clip_of(files, sampling), sampling)
    assert [(frame.size, round(np.mean(frame) / 20)) for frame in read] == [((64, 32), number) for number in taken]


def test_a_damaged_frame_is_skipped_with_a_warning(tmp_path, caplog):
    seeing.write_video(tmp_path / "x.avi", [noise(32, 32, seed) for seed in range(4)], "png", "rgb24")
    before, _, after = (tmp_path / "x.avi").read_bytes().rpartition(b"\x89PNG")
    (tmp_path / "x.avi").write_bytes(before + b"lost" + after)
    files, sampling = [str(tmp_path / "x.avi")], Sampling(ANY_AREA, 4, 8)
    frames = videos.read_frames(files, videos.clip_of(files, sampling), sampling)
    assert frames == [noise(32, 32, seed) for seed in (0, 1, 2, 2)]
    assert "x.avi has 1 damaged" in caplog.text


def test_a_phones_video_is_turned_upright(tmp_path):
    with av.open(str(tmp_path / "x.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=4, width=64, height=96, bit_rate=10**6)
        stream.set_display_rotation(-90)  # to be shown a quarter turn clockwise
        container.mux(stream.encode(av.VideoFrame.from_image(quarters().transpose(Image.Transpose.ROTATE_90))))
        container.mux(stream.encode())
    files, sampling = [str(tmp_path / "x.mp4")], Sampling(ANY_AREA, 2, 8)
    first, second = videos.read_frames(files, videos.clip_of(files, sampling), sampling)
    assert first == second
    assert np.abs(np.asarray(first, float) - np.asarray(quarters())).mean() < 8


def test_rows_from_a_hub_and_forked_workers_keep_their_images(job, prepare, tmp_path, monkeypatch):
    rows = [{"question": "<image>", "answer": "A", "image": noise(32 + 16 * number, 32)} for number in range(6)]
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, **__: SimpleNamespace(sha="commit"))
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: Dataset.from_list(rows))
    monkeypatch.setattr(tokenizing, "CHUNK_ROWS", 2)
    samples = prepare(job(dataset="someone/pictures", dataset_dir="ONLINE", preprocessing_num_workers=2)).train
    for row, (sequence,) in zip(rows, samples, strict=True):
        [(medium, start, end)] = sequence.media
        assert end - start == row["image"].width // 8
        assert images.read_image(medium.files[0], ANY_AREA).tobytes() == row["image"].tobytes()


def test_a_video_may_be_a_list_of_frames(job, prepare):
    mapping = job(rows=[chat("<video>", "A", videos=[["a.png", "c.png", "b.png"]])])
    [placed] = prepare(mapping).train[0][0].media
    assert encoder_of(mapping).media.pixels(placed).inputs["video_grid_thw"].tolist() == [[2, 4, 8]]


def test_the_data_command_names_each_file_and_counts_only_equal_images_as_shared(job, tmp_path):
    def overview(*files):
        return inspect_data(read_recipe(job(rows=[chat("<image>Q", "A", images=[file]) for file in files])), None)

    same, different = overview("a.png", "a.png"), overview("a.png", "b.png")
    assert f"[image {tmp_path}/b.png: 8 tokens]<|vision_end|>Q" in "".join(different.examples[1].pieces)
    assert different.shared < 0.2 < same.shared == 0.5


def test_a_model_without_video_says_so_and_keeps_the_word_as_text(job, prepare):
    assert len(prepare(job("llava", [chat("What does <video> do in HTML?", "It plays.")])).train) == 1
    with pytest.raises(DataError, match="a video, which this model does not take"):
        prepare(job("llava", [chat("<video>", "A", videos=["v.mkv"])]))


def test_a_missing_extra_is_named_and_text_needs_none(job, prepare, monkeypatch):
    monkeypatch.setitem(processing.PACKAGES, "no_such_module", "av")
    assert len(prepare(job(rows=[chat("Q", "A")])).train) == 1
    with pytest.raises(RecipeError, match=r"need av\.\n.*tunewright\[vision\]"):
        prepare(job())


@pytest.mark.slow
def test_the_data_package_imports_no_decoder():
    check = "import sys, tunewright.data; assert not {'PIL', 'av', 'torchvision', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True, env=os.environ)


def test_every_path_may_hold_spaces_and_chinese(seeing_model, job, prepare, tmp_path, monkeypatch):
    plain = prepare(job(rows=[chat("<image>", "A", images=["a.png"])])).train[0][0]
    home = tmp_path / "我的 项目 [1]"
    shutil.copytree(seeing_model("qwen2_vl"), home / "模型 甲")
    (home / "数据 集").mkdir()
    shutil.copy(tmp_path / "a.png", home / "数据 集" / "图 片.png")
    seeing.write_rows(home / "数据 集" / "问 答.jsonl", [chat("<image>", "A", images=["图 片.png"])])
    (home / "数据 集" / "dataset_info.json").write_text('{"问答 一": {"file_name": "问 答.jsonl"}}', encoding="gbk")
    lines = ["model_name_or_path: 模型 甲", "dataset: 问答 一", "dataset_dir: 数据 集", "tokenized_path: 词 元"]
    (home / "配 方.yaml").write_text("\n".join(lines), encoding="utf-8")
    monkeypatch.chdir(home)
    monkeypatch.setenv("TUNEWRIGHT_CACHE", str(home / "缓 存"))
    for _ in ("tokenized", "read back"):
        [[sequence]] = prepare("配 方.yaml").train
        assert sequence.ids.tolist() == plain.ids.tolist()
        assert sequence.media[0].medium.files == (str(home / "数据 集" / "图 片.png"),)
