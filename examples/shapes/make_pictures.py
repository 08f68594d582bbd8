"""Draws the example's pictures into out/pictures: a coloured shape each, of any size and place.

Every picture and every row is made by this script. `answers.txt` has the test rows' answers.
"""

import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow"]
SHAPES = ["circle", "square", "triangle"]
SIDE = 224
# How often each of the twelve appears.
REPEATS = {"train": 8, "test": 3}


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    grey = rng.randrange(200, 256)
    picture = Image.new("RGB", (SIDE, SIDE), (grey, grey, grey))
    size = rng.randrange(100, 200)
    left, top = rng.randrange(SIDE - size), rng.randrange(SIDE - size)
    right, bottom = left + size, top + size
    pen = ImageDraw.Draw(picture)
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (left + size // 2, top)], fill=colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(
            (left, top, right, bottom), fill=colour
        )
    return picture


def write_part(folder: Path, part: str, rng: random.Random) -> list[str]:
    """Returns its answers."""
    answers = []
    with (folder / f"{part}.jsonl").open("w") as rows:
        for index, (colour, shape) in enumerate(
            REPEATS[part] * list(itertools.product(COLOURS, SHAPES))
        ):
            name = f"{part}-{index}.png"
            draw(colour, shape, rng).save(folder / name)
            answers.append(f"A {colour} {shape}.")
            turns = [
                {"from": "human", "value": "<image>\nWhat is this?"},
                {"from": "gpt", "value": answers[-1]},
            ]
            print(json.dumps({"image": name, "conversations": turns}), file=rows)
    return answers


def main() -> None:
    folder = Path("out/pictures")
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    write_part(folder, "train", rng)
    (folder / "answers.txt").write_text("\n".join(write_part(folder, "test", rng)) + "\n")


if __name__ == "__main__":
    main()
