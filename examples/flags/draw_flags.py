"""Draws the example's pictures into out/flags: a flag of the International Code of Signals each.

Every picture and every row is made by this script. `answers.txt` has the test rows' answers.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

# Each flag as its rows of fields.
FLAGS = {
    "Echo": [["blue"], ["red"]],
    "Hotel": [["white", "red"]],
    "Juliett": [["blue"], ["white"], ["blue"]],
    "Kilo": [["yellow", "blue"]],
    "Lima": [["yellow", "black"], ["black", "yellow"]],
    "Tango": [["red", "white", "blue"]],
}
QUESTION = "Which signal flag is this?"
# How often each appears.
REPEATS = {"train": 12, "test": 3}


def draw(fields: list[list[str]], rng: random.Random) -> Image.Image:
    size = rng.randrange(200, 400), rng.randrange(200, 400)
    grey = rng.randrange(130, 190)
    picture = Image.new("RGB", size, (grey, grey + 10, grey + 20))
    side = round(min(size) * rng.uniform(0.6, 0.9))
    left, top = (rng.randrange(length - side) for length in size)
    height, width = side / len(fields), side / len(fields[0])
    for down, row in enumerate(fields):
        for across, colour in enumerate(row):
            x, y = left + across * width, top + down * height
            ImageDraw.Draw(picture).rectangle((x, y, x + width, y + height), fill=colour)
    return picture.rotate(rng.uniform(-8, 8), fillcolor=picture.getpixel((size[0] - 1, 0)))


def write_part(folder: Path, part: str, rng: random.Random) -> list[str]:
    """Returns its answers."""
    answers = []
    with (folder / f"{part}.jsonl").open("w") as rows:
        for index, name in enumerate(REPEATS[part] * list(FLAGS)):
            image = f"{part}-{index}.png"
            draw(FLAGS[name], rng).save(folder / image)
            answers.append(f"{name}.")
            turns = [
                {"from": "human", "value": f"<image>\n{QUESTION}"},
                {"from": "gpt", "value": answers[-1]},
            ]
            print(json.dumps({"image": image, "conversations": turns}), file=rows)
    return answers


def main() -> None:
    folder = Path("out/flags")
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    write_part(folder, "train", rng)
    (folder / "answers.txt").write_text("\n".join(write_part(folder, "test", rng)) + "\n")


if __name__ == "__main__":
    main()
