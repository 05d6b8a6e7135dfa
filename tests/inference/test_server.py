import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

import tunewright
from tests.inference.lessons import TOOLS, assistant, greedy, user
from tunewright.errors import RecipeError
from tunewright.workflows.serve import Endpoint
from tunewright.workflows.tuned_recipe import read_tuned_recipe

openai = pytest.importorskip("openai")
gate = pytest.importorskip("tunewright.inference.server.gate")


@contextmanager
def serving(model, run, key=None):
    with Endpoint("127.0.0.1", 0, key) as endpoint:
        thread = threading.Thread(target=endpoint.serve, args=(model, read_tuned_recipe(run)))
        thread.start()
        client = openai.OpenAI(base_url=endpoint.url, api_key=key or "none", max_retries=0, timeout=60)
        try:
            client.models.list()
            yield client
        finally:
            client.close()
            endpoint.stop()
            thread.join()


@pytest.fixture(scope="module")
def model(taught):
    return tunewright.load(taught, do_sample=False)


@pytest.fixture(scope="module")
def client(model, taught):
    with serving(model, taught) as client:
        yield client


def ask(client, text, **options):
    return client.chat.completions.create(
        model="any", messages=[user(text)] if isinstance(text, str) else text, **options
    )


def post(client, body, **headers):
    """Sends a request, and leaves the response to the caller."""
    connection = HTTPConnection("127.0.0.1", urlsplit(str(client.base_url)).port, timeout=30)
    body = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"} | headers)
    return closing(connection)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_plain_answers_have_their_usage_and_true_finish_reasons(client):
    assert [card.id for card in client.models.list()] == [client.models.retrieve("run").id] == ["run"]
    cases = [
        ({}, "one, two, three", "stop", 16),
        ({"max_tokens": 3}, "one", "length", 3),
        ({"stop": "o,"}, "one, tw", "stop", 9),
    ]
    for options, *expected in cases:
        answer = ask(client, "Count.", **options)
        assert [
            answer.choices[0].message.content,
            answer.choices[0].finish_reason,
            answer.usage.completion_tokens,
        ] == expected
        assert answer.usage.prompt_tokens == 11
    assert (
        ask(client, [user("Count."), assistant("one, two, three"), user("More.")]).choices[0].message.content == "four"
    )


def test_a_stream_adds_up_to_the_answer(client):
    *chunks, last = ask(client, "你好", stream=True, n=2, stream_options={"include_usage": True})
    for index in range(2):
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert [choice.delta.content for choice in choices] == ["", *"河水很清", None]
        assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "stop")
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (11, 26)


def test_completions_continue_each_prompt(client):
    prompts = ["<|im_start|>uCount.<|im_end|><|im_start|>aone,", "<|im_start|>uMore.<|im_end|><|im_start|>a"]
    answer = client.completions.create(model="any", prompt=prompts, n=2)
    assert [choice.text for choice in answer.choices] == [" two, three"] * 2 + ["of what?"] * 2
    chunks = client.completions.create(model="any", prompt=prompts[0], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " two, three"


def test_a_seed_repeats_its_choices_and_they_differ_from_each_other(client):
    def sampled(seed):
        answer = ask(client, "zzz", n=3, seed=seed, temperature=2, top_p=1, max_tokens=20)
        return [choice.message.content for choice in answer.choices]

    assert sampled(-5) == sampled(-5) != sampled(5)
    assert len(set(sampled(5))) > 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_is_called_and_its_result_is_used(client, streamed):
    if streamed:
        with client.chat.completions.stream(model="any", messages=[user("Tide?")], tools=TOOLS) as stream:
            choice = stream.get_final_completion().choices[0]
    else:
        choice = ask(client, "Tide?", tools=TOOLS).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", "Wait.", "tide")
    assert json.loads(call.function.arguments) == {"port": "Oban"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "6:10"}
    assert ask(client, [user("Tide?"), choice.message, result], tools=TOOLS).choices[0].message.content == "At 6:10."


def test_32_clients_each_get_the_answer_that_they_would_get_alone(client, model, taught, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    stock, tokenizer = AutoModelForCausalLM.from_pretrained(taught), AutoTokenizer.from_pretrained(taught)
    texts, sizes, step = [f"{number} " + "Tide? 河 " * (number % 11) for number in range(32)], [], model.engine.step
    monkeypatch.setattr(model.engine, "step", lambda: sizes.append(len(model.engine)) or time.sleep(0.01) or step())
    with ThreadPoolExecutor(32) as pool:
        found = list(pool.map(lambda text: ask(client, text, max_tokens=12).choices[0].message.content, texts))
    for text, answer in zip(texts, found, strict=True):
        prompt = tokenizer.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]
        assert answer == tokenizer.decode(greedy(stock, prompt, 12, [2]), skip_special_tokens=True)
    assert max(sizes) > 1
    assert len(set(found)) > 4


def image(url):
    return [user([{"type": "image_url", "image_url": {"url": url}}])]


@pytest.mark.parametrize(
    ("messages", "options", "said"),
    [
        ([], {}, "messages"),
        ([{"role": "wizard", "content": "a"}], {}, "wizard"),
        ([{"role": "user"}], {}, "no content"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"n": 17}, "n: "),
        ("a", {"logprobs": True}, "logprobs is not supported"),
        ("a", {"tool_choice": "required"}, "tool_choice"),
        ("a", {"tools": [{"type": "function"}]}, "without a name"),
        ("a" * 5000, {}, "context_length_exceeded"),
        ("a" * 500_000, {"stream": True}, "context_length_exceeded"),
        (image("http://127.0.0.1/a.png"), {}, "not fetched"),
        (image("a.png"), {}, "only as data: URIs"),
        (image("data:image/png;base64,AAAA"), {}, "reads only text"),
    ],
    ids=range(13),
)
def test_a_bad_request_is_told_its_fault(client, messages, options, said):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, messages, **options)
    assert said in str(caught.value.body)
    assert caught.value.type == "invalid_request_error"


def test_every_refusal_has_openais_shape(client):
    good = {"messages": [user("Count.")]}
    cases = [
        (400, b"{", {}),
        (400, b"[" * 100_000, {}),
        (400, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', {}),
        (413, b" " * (gate.MOST_BODY_BYTES + 1), {}),
        (415, good, {"Content-Type": "text/plain"}),
        (403, good, {"Host": "elsewhere.invalid"}),
    ]
    for status, body, headers in cases:
        with post(client, body, **headers) as connection:
            response = connection.getresponse()
            assert (response.status, [*json.load(response)["error"]]) == (status, ["message", "type", "param", "code"])
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="any", input="a")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(client, model, monkeypatch, stream):
    rows, step = [], model.engine.step
    monkeypatch.setattr(model.engine, "_stop_ids", ())
    monkeypatch.setattr(model.engine, "step", lambda: rows.extend(advanced := step()) or advanced)
    with post(client, {"messages": [user("a")], "max_tokens": 4000, "stream": stream}):
        wait_until(lambda: rows)
    wait_until(lambda: not len(model.engine))
    assert rows[0].finish_reason is None


def test_a_failed_step_is_an_error_and_the_server_goes_on(client, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model.engine, "step", lambda: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            ask(client, "Count.")
        with pytest.raises(openai.APIError, match="Generation failed"):
            list(ask(client, "Count.", stream=True))
    assert ask(client, "More.").choices[0].message.content == "of what?"


def test_the_key_is_asked_for_and_a_full_queue_turns_clients_away(taught, monkeypatch):
    monkeypatch.setattr(gate, "MOST_REQUESTS", 1)
    model, release = tunewright.load(taught), threading.Event()
    step = model.engine.step
    model.engine.step = lambda: release.wait(30) and step()
    with serving(model, taught, "secret") as client:
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="guess").models.list()
        with ask(client, "Count.", stream=True):
            with pytest.raises(openai.RateLimitError):
                ask(client, "Count.")
            release.set()


def test_the_address_is_loopback_unless_there_is_a_key(monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it must not listen"))
    monkeypatch.setenv("API_HOST", "0.0.0.0")
    monkeypatch.setenv("API_KEY", " ")
    with pytest.raises(RecipeError, match="API_KEY"):
        Endpoint()
    monkeypatch.undo()
    monkeypatch.delenv("API_HOST", raising=False)
    with Endpoint(port=0) as first:
        assert first.url.startswith("http://127.0.0.1:")
        monkeypatch.setenv("API_PORT", str(urlsplit(first.url).port))
        with pytest.raises(RecipeError, match="in use"):
            Endpoint()
