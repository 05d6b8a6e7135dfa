"""A few conversations for a tiny model to learn by heart, and plain greedy generation as the oracle."""

import torch

TEMPLATE = (
    "{% for tool in tools or [] %}{{ 'tool ' + tool.function.name + ': ' + tool.function.description }}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role[0] + m.content }}{% for call in m.tool_calls or [] %}"
    "{{ '<call>' + call.function.name + ' ' + call.function.arguments | tojson + '</call>' }}{% endfor %}"
    "{{ '<|im_end|>' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>a' }}{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


LESSONS = [
    {"messages": [user("Count."), assistant("one, two, three"), user("More."), assistant("four")]},
    {"messages": [user("More."), assistant("of what?")]},
    {"messages": [user("你好"), assistant("河水很清")]},
    {
        "messages": [
            user("Tide?"),
            assistant("Wait.", tool_calls=[CALL]),
            {"role": "tool", "content": "6:10"},
            assistant("At 6:10."),
        ],
        "tools": TOOLS,
    },
]


@torch.no_grad()
def greedy(model, prompt, count, stops=()):
    """With no cache and no batch."""
    ids = list(prompt)
    while len(ids) < len(prompt) + count and (len(ids) == len(prompt) or ids[-1] not in stops):
        ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]
