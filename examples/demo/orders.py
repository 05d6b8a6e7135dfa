"""The demo's task: a customer's message in, an order as JSON out. The phrases are model-written."""

import json
import random

INSTRUCTION = "Turn the message into an order."
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
PHRASES = [
    "Please send {count} {item} to {city} by {day}.",
    "Hi! Could we get {count} {item} on {day}? We are in {city}.",
    "Our {city} shop needs {item}, {count} of them, for {day}.",
    "{day} works for us. Ship {count} {item} to the {city} office.",
    "We ran out of {item} in {city}. Bring {count} on {day}, thanks.",
    "Order for {city}: {count} {item}, due {day}.",
]
# The model is tried on items, cities and a phrasing that it never trained on.
TRAINING = {
    "phrases": PHRASES,
    "items": [
        "chairs",
        "lamps",
        "kettles",
        "towels",
        "monitors",
        "notebooks",
        "ladders",
        "blankets",
        "helmets",
        "cables",
        "mugs",
        "rugs",
        "shelves",
    ],
    "cities": [
        "Oslo",
        "Lima",
        "Cairo",
        "Osaka",
        "Denver",
        "Porto",
        "Nairobi",
        "Hanoi",
        "Perth",
        "Quito",
        "Lyon",
        "Seoul",
        "Dublin",
        "Pune",
        "Tunis",
    ],
}
UNSEEN = {
    "phrases": [*PHRASES[:2], "By {day} we want {count} {item} delivered in {city}."],
    "items": ["umbrellas", "keyboards", "pillows", "bicycles"],
    "cities": ["Madrid", "Toronto", "Chengdu", "Helsinki"],
}


def orders(count: int, phrases: list[str], items: list[str], cities: list[str]) -> list[dict[str, str]]:
    """Rows in the Alpaca layout."""
    chance, rows = random.Random(0), []
    for _ in range(count):
        quantity = chance.randint(2, 10) if chance.random() < 0.6 else chance.randint(11, 99)
        order = {
            "item": chance.choice(items),
            "quantity": quantity,
            "city": chance.choice(cities),
            "day": chance.choice(DAYS),
        }
        spelled = NUMBERS[quantity - 2] if quantity <= 10 else quantity
        message = chance.choice(phrases).format(count=spelled, **order)
        rows.append({"instruction": INSTRUCTION, "input": message, "output": json.dumps(order)})
    return rows
