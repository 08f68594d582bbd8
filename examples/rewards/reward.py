"""A reward_command: it reads a JSON line for each answer, and prints a reward a line."""

import json
import sys

for line in sys.stdin:
    row = json.loads(line)
    words = row["completion"].replace(".", " ").split()
    print(1 / len(words) if row["answer"] in words else 0)
