"""A reward command: `rewards.py RECORD [FAULT STEP]`. It adds the lines that it gets to that file.

It goes wrong at the third answer of that batch, for as long as a file named as the fault lies
beside the record.
"""

import json
import sys
import time
from pathlib import Path


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def reward(completion, word):
    words = text_of(completion).split()
    return sum(each < "g" for each in words) / (1 + len(words)) + (word in words)


def main(record, fault=None, batch=0):
    lines = sys.stdin.readlines()
    with open(record, "a") as file:
        file.writelines(lines)
    batches = Path(record).read_text().count("\n") // len(lines)
    is_faulty = fault and batches >= int(batch) and Path(record).with_name(fault).exists()
    for number, row in enumerate(map(json.loads, lines)):
        if is_faulty and number == 2:
            if fault == "nan":
                print("nan")
                continue
            time.sleep(600 if fault == "hang" else 0)
            sys.exit(3 if fault == "crash" else 0)
        print(reward(row["completion"], row["word"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
