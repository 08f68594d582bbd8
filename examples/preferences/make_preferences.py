"""Writes the example's rows: café orders, each with a short reply that is preferred to a long one.

The sentences are model-written, and this script combines them.
"""

import itertools
import json
import random
from pathlib import Path

SYSTEM = "You work at the counter of a small café. Reply to the customer."
SIZES = ["small", "medium", "large"]
DRINKS = ["latte", "mocha", "cappuccino", "flat white", "green tea", "hot chocolate", "americano"]
REQUESTS = ["Can I get a {}?", "One {}, please.", "I'd like a {}.", "Could you make me a {}?"]
SHORT = "One {}, coming up."
LONG = [
    "Of course! I'd be happy to help you with a {}. Is there anything else that you would like?",
    "I'm sorry, but I'm not sure that we have a {}. Let me know if you have other questions.",
    "Sure, here is a {} for you. It is a very popular choice, and I hope that you enjoy it!",
]


def main() -> None:
    draw = random.Random(0)
    rows = []
    for size, drink, request in itertools.product(SIZES, DRINKS, REQUESTS):
        order = f"{size} {drink}"
        rows.append(
            {
                "system": SYSTEM,
                "prompt": request.format(order),
                "chosen": SHORT.format(order),
                "rejected": draw.choice(LONG).format(order),
            }
        )
    draw.shuffle(rows)
    for name, part in {"validation": rows[:12], "train": rows[12:]}.items():
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in part)
        (Path(__file__).parent / f"{name}.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main()
