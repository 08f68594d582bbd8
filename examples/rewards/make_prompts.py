"""Writes the examples' rows: notes about parcels, each with a question and its short answer.

The sentences are model-written, and this script combines them.
"""

import json
import random
from pathlib import Path

NAMES = ["Anna", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jack"]
CITIES = ["Paris", "Rome", "Berlin", "Madrid", "Oslo", "Vienna", "Lisbon", "Dublin", "Prague"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
NOTES = [
    "{name} sent a parcel to {city} on {day}.",
    "On {day}, a parcel from {name} went to {city}.",
    "The parcel for {city} was sent by {name} on {day}.",
]
QUESTIONS = {"name": "Who sent it?", "city": "Where did it go?", "day": "When was it sent?"}


def main() -> None:
    draw = random.Random(0)
    answers: dict[str, str] = {}
    while len(answers) < 224:
        facts = dict(name=draw.choice(NAMES), city=draw.choice(CITIES), day=draw.choice(DAYS))
        asked = draw.choice(list(QUESTIONS))
        answers[f"{draw.choice(NOTES).format(**facts)} {QUESTIONS[asked]}"] = facts[asked]
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
    for name, part in {"validation": rows[:24], "train": rows[24:]}.items():
        lines = "".join(json.dumps(row) + "\n" for row in part)
        (Path(__file__).parent / f"{name}.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main()
