"""Writes the example's rows: messages to a shop, each with the team that should read it.

The sentences are model-written and model-labelled, and this script combines them. The validation
rows have sentences that no training row has.
"""

import csv
import itertools
import random
from pathlib import Path

THINGS = ["kettle", "lamp", "backpack"]
SENTENCES = {
    "billing": [
        "You charged my card twice for the {}.",
        "The invoice for my {} has the wrong amount.",
        "Why did the {} cost more than the listed price?",
        "I never got a receipt for the {}.",
        "My discount was not taken off the payment for the {}.",
        "I was billed too much for the {}.",
        "The refund for the {} is not in my bank account.",
        "Can I pay for the {} in instalments?",
        "There is a fee on the bill for my {} that I do not recognise.",
        "Please send me a tax invoice for the {}.",
        "My payment for the {} was declined, but the money is gone.",
        "You took the wrong sum from my account for the {}.",
        "The voucher that I used for the {} was ignored at checkout.",
        "I want to change the card that pays for the {}.",
        "My statement shows two payments for one {}.",
        "The total for the {} includes tax twice.",
        "I paid full price for a {} that was on sale.",
        "Could you correct the receipt for my {}?",
    ],
    "delivery": [
        "My {} has still not arrived.",
        "Where is the parcel with my {}?",
        "The courier took my {} to the wrong address.",
        "When will you ship the {}?",
        "Tracking says that my {} has been in transit for weeks.",
        "The package with the {} is late.",
        "The driver never came with my {}.",
        "Can you send the {} to my office instead?",
        "My {} was marked as delivered, but it is not here.",
        "I need a tracking number for the {}.",
        "The post office has lost my {}.",
        "Which day will the {} get here?",
        "My {} was left with a neighbour whom I cannot find.",
        "The shipment with my {} is stuck at customs.",
        "I have waited a month for the {} to be dispatched.",
        "The courier missed the time slot for my {}.",
        "Has my {} left your warehouse yet?",
        "The parcel with the {} went to another town.",
    ],
    "faults": [
        "The {} broke after two days.",
        "My new {} does not work at all.",
        "There is a crack in the side of the {}.",
        "A part of the {} has come loose.",
        "The {} is defective and smells of burning.",
        "My {} fell apart and stopped working.",
        "The {} makes a rattling noise.",
        "A seam on my {} has split.",
        "The surface of the {} is peeling off.",
        "My {} is dented and scratched.",
        "The handle of the {} snapped the first time I used it.",
        "The {} is faulty and needs to be repaired.",
        "There is a hole in my new {}.",
        "The {} wore out within a week.",
        "Something inside the {} is broken.",
        "The {} is badly made, and a piece fell off.",
        "My {} is damaged and cannot be used.",
        "The {} has a crack that keeps growing.",
    ],
}


def main() -> None:
    for name, some in {"train": slice(-4), "validation": slice(-4, None)}.items():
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
