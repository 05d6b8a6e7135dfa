import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests import tiny
from tunewright.devices import CpuDevice
from tunewright.errors import DeviceError
from tunewright.inference.generation.engine import Engine, Limits, PromptTooLong
from tunewright.inference.generation.request import Generation, Request, Sampling
from tunewright.inference.generation.routing import fastest_runner
from tunewright.inference.generation.runners import Flat, Separate, Shelved
from tunewright.inference.generation.sampling import choose_tokens
from tunewright.inference.weights import for_generation

LIMITS = Limits(context=512, rows=5, prompt_tokens=150, cache_tokens=10**6)
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES = [
    ("llama", {}, Flat),
    ("mistral", {}, Flat),
    ("gemma2", {}, Flat),
    ("qwen3_moe", {}, Flat),
    ("gpt2", {}, Flat),
    ("lfm2", {}, Shelved),
    ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention", "linear_attention"], **LINEAR}, Shelved),
    ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 11}, Separate),
    ("mamba", {}, Shelved),
    ("bloom", {}, Separate),
]


def engine_for(model, runner=Flat, limits=LIMITS, stops=()):
    device = CpuDevice()
    return Engine(lambda: runner(model, device, device.plain_kernels()), lambda *_: "", stops, limits)


def answers(engine, requests):
    return {number: row.tokens for number, row in engine.run(requests)}


def mixed_requests(count, seed=0):
    """Lengths on both sides of two shelves' ends, with shared openings and a repeated prompt."""
    chance = random.Random(seed)
    opening = chance.choices(range(4, 259), k=20)
    prompts = [opening[: chance.choice([0, 20])] + chance.choices(range(4, 259), k=200) for _ in range(count - 1)]
    prompts = [prompt[: chance.choice([1, 7, 30, 58, 63, 64, 125])] for prompt in prompts]
    return [Request(prompt, Sampling(chance.randint(1, 12))) for prompt in [*prompts, prompts[-1]]]


def assert_greedy(stock, requests, found):
    for number, request in enumerate(requests):
        with torch.no_grad():
            logits = stock(input_ids=torch.tensor([request.prompt + found[number]]), use_cache=False).logits[0]
        assert found[number] == logits[len(request.prompt) - 1 : -1].argmax(-1).tolist()
        assert len(found[number]) == request.sampling.max_tokens


@pytest.mark.parametrize(("family", "changes", "runner"), FAMILIES, ids=[family for family, *_ in FAMILIES])
def test_rows_that_come_and_go_get_the_stock_models_tokens(family, changes, runner):
    stock = tiny.model(family, **changes).eval()
    stock.set_attn_implementation("eager")
    model = for_generation(tiny.model(family, **changes).eval(), CpuDevice(), torch.float32)
    assert fastest_runner(model.config, LIMITS.context) is runner
    requests = mixed_requests(4 if runner is Separate else 14)
    assert_greedy(stock, requests, answers(engine_for(model, runner), requests))


def test_positions_that_follow_the_longest_row_are_not_batched():
    config = tiny.config("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert fastest_runner(config, 4096) is Flat
    assert fastest_runner(config, 8192) is Separate


@pytest.mark.parametrize("seed", range(3))
def test_cancelled_rows_leave_the_others_as_they_were(seed):
    model, chance, requests = tiny.model("mistral").eval(), random.Random(seed), mixed_requests(16, seed)
    engine = engine_for(model, limits=replace(LIMITS, rows=12, cache_tokens=700))
    rows = [engine.prepare(request) for request in requests]
    for row in rows:
        engine.add(row)
    cancelled = chance.sample(rows, 5)
    while len(engine):
        assert len(engine.step()) <= 700 // 64
        if cancelled:
            engine.cancel(cancelled.pop())
    finished = [row for row in rows if row.finish_reason]
    assert 11 <= len(finished) < 16
    assert_greedy(model, [row.request for row in finished], [row.tokens for row in finished])


def test_a_finished_row_makes_room_while_a_long_one_goes_on():
    requests = [Request([5, 6], Sampling(40)), *[Request([7, 8], Sampling(2))] * 6]
    engine = engine_for(tiny.model("llama").eval(), limits=replace(LIMITS, rows=2))
    assert [number for number, row in engine.run(requests) if row.finish_reason] == [1, 2, 3, 4, 5, 6, 0]


def test_a_seed_gives_the_same_answer_alone_and_in_a_crowd():
    engine = engine_for(tiny.model("llama").eval())
    requests = [
        replace(request, sampling=Sampling(10, 0.8 + number % 2, top_k=number % 3 * 20, seed=number))
        for number, request in enumerate(mixed_requests(6))
    ]
    together = answers(engine, requests)
    assert [together[number] for number in range(6)] == [answers(engine, [request])[0] for request in requests]
    assert together[4] != together[5]


def test_the_context_ends_an_answer_and_refuses_a_prompt():
    engine = engine_for(tiny.model("llama").eval(), limits=replace(LIMITS, context=10))
    *_, (_, row) = engine.run([Request([5] * 7, Sampling())])
    assert (len(row.tokens), row.finish_reason) == (3, "length")
    with pytest.raises(PromptTooLong, match="10 tokens"):
        engine.prepare(Request([5] * 10, Sampling()))


def generation(sampling, prompt=(3,), tokenizer=None, **options):
    def decode(tokens, skip):
        return tokenizer.decode(tokens, skip_special_tokens=skip) if tokenizer else ""

    return Generation(Request(list(prompt), sampling, **options), decode, [2], 512)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.7), (6, 0.8)])
def test_tokens_are_drawn_as_transformers_would_draw_them(top_k, top_p):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(1))
    prompt, expected = torch.tensor([[0, 4, 7]]), logits.clone()
    steps = [RepetitionPenaltyLogitsProcessor(1.7), TemperatureLogitsWarper(0.8)]
    for step in [*steps, TopKLogitsWarper(top_k or 12), TopPLogitsWarper(top_p)]:
        expected = step(prompt, expected)
    sampling = Sampling(1, 0.8, top_p, top_k, repetition_penalty=1.7)
    rows = [generation(replace(sampling, seed=seed), [0, 4, 7]) for seed in range(4000)]
    drawn = Counter(choose_tokens(logits.repeat(len(rows), 1), rows))
    for token, share in enumerate(expected.softmax(-1)[0].tolist()):
        assert drawn[token] / len(rows) == pytest.approx(share, abs=0.025 if share else 0)


def test_openais_penalties_count_the_answer_alone():
    rows = [generation(Sampling(presence_penalty=0.5, frequency_penalty=rate), prompt=[1]) for rate in (0.2, 0.3)]
    for row in rows:
        row.add(0)
        row.add(0)
    assert choose_tokens(torch.tensor([[2.0, 1.0, 0.0]] * 2), rows) == [0, 1]


def test_an_overflow_is_an_error_and_not_an_answer():
    with pytest.raises(DeviceError, match="infer_dtype"):
        choose_tokens(torch.tensor([[0.0, torch.nan]]), [generation(Sampling())])


def test_pieces_hold_whole_characters_and_nothing_of_a_stop():
    tokenizer, chance = tiny.tokenizer(), random.Random(0)
    for _ in range(150):
        text = "".join(chance.choices("ab河 🙂", k=chance.randint(1, 14)))
        stop = "".join(chance.choices("ab河", k=chance.randint(1, 3)))
        tokens = tokenizer.encode(text)
        row = generation(Sampling(len(tokens), stop=(stop,)), tokenizer=tokenizer)
        for token in tokens:
            if not row.finish_reason:
                row.add(token)
        assert row.text == text.partition(stop)[0]
        assert row.finish_reason == ("stop" if stop in text else "length")
