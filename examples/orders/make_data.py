"""Writes the example's data: café orders in plain words, each with the ticket for the bar.

Every row is made by this script. No order of the validation file is in the training file.
"""

import itertools
import json
import random
from pathlib import Path

DRINKS = ["latte", "cappuccino", "mocha", "americano", "flat white", "hot chocolate", "chai"]
SIZES = ["small", "medium", "large"]
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4}
PLACES = {
    "to go": "takeaway",
    "to take away": "takeaway",
    "for here": "table",
    "to drink in": "table",
}
PHRASES = [
    "Could I get {} {}?",
    "I'd like {} {}, please.",
    "Good morning! {} {}, thanks.",
    "We'll have {} {}.",
    "Can you make me {} {}?",
]


def make_row(rng: random.Random, drink: str, size: str, count: str, place: str) -> str:
    plural = "s" if COUNTS[count] > 1 else ""
    order = rng.choice(PHRASES).format(f"{count} {size} {drink}{plural}", place)
    ticket = f"TICKET {COUNTS[count]} x {drink} | {size} | {PLACES[place]}"
    messages = [{"role": "user", "content": order}, {"role": "assistant", "content": ticket}]
    return json.dumps({"messages": messages}) + "\n"


def main() -> None:
    rng = random.Random(0)
    rows = [make_row(rng, *order) for order in itertools.product(DRINKS, SIZES, COUNTS, PLACES)]
    rng.shuffle(rows)
    folder = Path(__file__).parent
    (folder / "train.jsonl").write_text("".join(rows[:240]))
    (folder / "validation.jsonl").write_text("".join(rows[240:264]))


if __name__ == "__main__":
    main()
