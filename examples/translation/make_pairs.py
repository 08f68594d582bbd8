"""Writes the example's rows: a shop's English notices in its own Romanian wording.

The sentences are generated from the templates and words below, which a language model wrote.
"""

import itertools
import json
import random
from pathlib import Path

GOODS = {
    "the blue kettle": "fierbătorul albastru",
    "the oak shelf": "raftul de stejar",
    "the wool rug": "covorul de lână",
    "the garden hose": "furtunul de grădină",
    "the steel whisk": "telul de oțel",
    "the small mixer": "mixerul mic",
    "the leather stool": "taburetul de piele",
    "the wall clock": "ceasul de perete",
}
DAYS = {
    "Monday": "luni",
    "Tuesday": "marți",
    "Wednesday": "miercuri",
    "Thursday": "joi",
    "Friday": "vineri",
}
NOTICES = {
    "We ship {good} on {day}.": "Expediem {good} {day}.",
    "You can pick up {good} on {day}.": "Poți ridica {good} {day}.",
    "We restock {good} on {day}, sorry.": "Readucem în stoc {good} {day}, scuze.",
    "Please send {good} back by {day}.": "Te rugăm să returnezi {good} până {day}.",
    "On {day} we mark {good} down by {number}%.": "Ieftinim {good} cu {number}% {day}.",
    "We put {good} aside for you until {day}.": "Îți rezervăm {good} până {day}.",
}
HELD_OUT = 16


def main() -> None:
    draw = random.Random(0)
    rows = []
    for notice, good, day in itertools.product(NOTICES, GOODS, DAYS):
        number = draw.randrange(5, 50, 5)
        english = notice.format(good=good, day=day, number=number)
        romanian = NOTICES[notice].format(good=GOODS[good], day=DAYS[day], number=number)
        rows.append({"translation": {"en": english, "ro": romanian}})
    draw.shuffle(rows)
    parts = {
        "validation": rows[:HELD_OUT],
        "test": rows[HELD_OUT : 2 * HELD_OUT],
        "train": rows[2 * HELD_OUT :],
    }
    for name, part in parts.items():
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in part)
        (Path(__file__).parent / f"{name}.jsonl").write_text(lines)


if __name__ == "__main__":
    main()
