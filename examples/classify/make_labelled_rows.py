"""Writes the example's rows: messages to a shop, each with the team that should read it.

The sentences are model-written and model-labelled, and this script combines them. The validation
rows have sentences that no training row has.
"""

import csv
import itertools
import random
from pathlib import Path

THINGS = ["kettle", "lamp", "backpack", "toaster", "jacket", "desk fan"]
SENTENCES = {
    "billing": [
        "You charged my card twice for the {}.",
        "The invoice for my {} has the wrong amount.",
        "Why did the {} cost more than the listed price?",
        "I never got a receipt for the {}.",
        "My discount was not taken off the payment for the {}.",
        "I was billed too much for the {}.",
    ],
    "delivery": [
        "My {} has still not arrived.",
        "Where is the parcel with my {}?",
        "The courier took my {} to the wrong address.",
        "When will you ship the {}?",
        "Tracking says that my {} has been in transit for weeks.",
        "The package with the {} is late.",
    ],
    "faults": [
        "The {} broke after two days.",
        "My new {} does not work at all.",
        "There is a crack in the side of the {}.",
        "A part of the {} has come loose.",
        "The {} is defective and smells of burning.",
        "My {} fell apart and stopped working.",
    ],
}


def main() -> None:
    for name, some in {"train": slice(-1), "validation": slice(-1, None)}.items():
        rows = [
            (sentence.format(thing), team)
            for team, sentences in SENTENCES.items()
            for sentence, thing in itertools.product(sentences[some], THINGS)
        ]
        random.Random(0).shuffle(rows)
        with (Path(__file__).parent / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([("text", "label"), *rows])


if __name__ == "__main__":
    main()
