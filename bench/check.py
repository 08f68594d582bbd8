"""Times `hone check` on chats beside `apply_chat_template` over `datasets.map`, on the same cores.

Both start from one JSON Lines file and an empty cache, and end with every row's tokens on disk.
Hone also finds what is learnt. Python's imports and its loading of the tokenizer are not timed.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
from pretrained import TOKENIZER_FILES, folder_of
from service import add_programs_option, flags
from transformers import AutoTokenizer, PreTrainedTokenizerBase


def write_chats(path: Path, count: int, tokenizer: PreTrainedTokenizerBase) -> None:
    """One to three exchanges. Words follow Zipf's law, and the rarer ones take several tokens."""
    draw = random.Random(0)
    vocabulary = sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
    words = [
        token[1:]
        for token, _ in vocabulary
        if token[0] == "Ġ" and token[1:].isalpha() and token[1:].isascii()
    ]
    words += [draw.choice(words) + draw.choice(words) for _ in range(200_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def message(role: str, usual_words: float) -> dict[str, str]:
        length = 1 + int(usual_words * draw.lognormvariate(0, 0.7))
        text = " ".join(draw.choices(words, cum_weights=weights, k=length))
        return {"role": role, "content": f"{text.capitalize()}, {draw.randrange(1000)}."}

    with path.open("w") as file:
        for _ in range(count):
            turns = [("user", 10), ("assistant", 30)] * draw.randint(1, 3)
            file.write(json.dumps({"messages": [message(*turn) for turn in turns]}) + "\n")


def run_hone(hone: Path, model: Path, file: Path, cache: Path) -> tuple[int, float, int]:
    """Returns the tokens, the seconds and the peak of resident memory in MiB."""
    # A child of this process would start with this process's peak.
    command = [
        "time",
        "--format=%M",
        str(hone),
        "check",
        "--json",
        *flags({"model": model, "train_file": file}),
    ]
    started = time.perf_counter()
    environment = os.environ | {"HONE_TOKEN_CACHE": str(cache)}
    result = subprocess.run(command, check=True, capture_output=True, env=environment)
    seconds = time.perf_counter() - started
    return (
        json.loads(result.stdout)["parts"][0]["tokens"],
        seconds,
        int(result.stderr.split()[-1]) >> 10,
    )


def run_python(
    tokenizer: PreTrainedTokenizerBase, file: Path, cache: Path, **options: Any
) -> tuple[int, float]:
    def encode(rows: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)}

    started = time.perf_counter()
    rows = datasets.Dataset.from_json(str(file), cache_dir=str(cache))
    rows = rows.map(encode, remove_columns="messages", **options)
    seconds = time.perf_counter() - started
    return sum(len(chunk.flatten()) for chunk in rows.data["input_ids"].chunks), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    add_programs_option(parser)
    options = parser.parse_args()

    datasets.disable_progress_bars()
    hone, model = options.programs / "hone", folder_of(options.model, *TOKENIZER_FILES)
    tokenizer = AutoTokenizer.from_pretrained(model)
    cores = len(os.sched_getaffinity(0))
    peers: dict[str, dict[str, Any]] = {
        f"rows, {cores} processes": {"num_proc": cores},
        f"batches, {cores} processes": {"num_proc": cores, "batched": True},
        "batches, threads": {"batched": True},
    }
    for count in options.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            file = folder / "chats.jsonl"
            write_chats(file, count, tokenizer)
            tokens, ours, memory = run_hone(hone, model, file, folder / "hone")
            print(f"{count} chats, {tokens} tokens, {cores} cores")
            print(f"  Hone: {ours:.1f} s, {memory} MiB (target: under 500)")
            _, cached, _ = run_hone(hone, model, file, folder / "hone")
            print(f"  Hone, cached: {cached:.1f} s", flush=True)
            times = {}
            for peer, settings in peers.items():
                their_tokens, times[peer] = run_python(tokenizer, file, folder / peer, **settings)
                if their_tokens != tokens:
                    raise SystemExit(f"{peer} gives {their_tokens} tokens")
                print(f"  {peer}: {times[peer]:.1f} s", flush=True)
            fastest = min(times, key=lambda peer: times[peer])
            print(f"  Hone is {times[fastest] / ours:.2f} times as fast as the fastest (target: 2)")
            # Larger files go only to the peer that won.
            peers = {fastest: peers[fastest]}


if __name__ == "__main__":
    main()
