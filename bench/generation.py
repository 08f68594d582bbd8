"""Times generation beside transformers' batched `generate`, the memory's limit and llama.cpp.

`batch` has 32 chats under one system prompt, and `single` one short question. A CPU runs
SmolLM2-135M-Instruct in fp32, greedily. A GPU machine may lack a network, so there the model has
Llama 3.1 8B's shape and random weights, and samples until it meets one of many end tokens.
No time includes the loading of the model.
"""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, cast

import plain_loop
import torch
from cpu import keep_freed_memory
from pretrained import TOKENIZER_FILES, folder_of
from random_models import config_of, write_weights
from service import HONE, Keys, flags, parser_for
from tables import print_head, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer

Prompts = list[list[int]]
# The tokens that were written, and the seconds that took.
Timing = tuple[int, float]

SYSTEM = (
    "You are the assistant of a small public library. Answer each visitor's question in plain "
    "words. The library opens at nine and closes at six, and is shut on Sundays and public "
    "holidays. A card is free for anyone who lives in the town. A visitor may borrow ten books "
    "for three weeks, and may renew each of them twice unless someone else is waiting for it. "
    "There is no fine for a child's book. The reading room upstairs is quiet, and has desks with "
    "lamps and sockets. Do not make up a title or an author. If you do not know something, say "
    "so, and point the visitor to the desk by the entrance. Be friendly, and keep to the question"
    " that was asked."
)
ASKING = [
    "What is {}?",
    "Describe {} in one sentence.",
    "Tell me about {}.",
    "Name a book about {}.",
]
TOPICS = ["the moon", "a volcano", "jazz", "chess", "a library card", "the Nile", "bread", "poetry"]


def write_chats(model: Path, name: str) -> Prompts:
    tokenizer = AutoTokenizer.from_pretrained(model)
    system = [{"role": "system", "content": SYSTEM}]
    chats = [
        [*system, {"role": "user", "content": ask.format(topic)}]
        for ask, topic in itertools.product(ASKING, TOPICS)
    ]
    if name == "single":
        chats = [
            [{"role": "system", "content": ""}, {"role": "user", "content": "Write a long story."}]
        ]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return cast(Prompts, ids)


def draw_prompts(name: str) -> Prompts:
    draw = random.Random(0)
    common = draw.choices(range(100, 30_000), k=150) if name == "batch" else []
    return [
        common + draw.choices(range(100, 30_000), k=draw.randint(8, 24))
        for _ in range(32 if common else 1)
    ]


def run_hone(
    options: argparse.Namespace, model: Path, prompts: Prompts, keys: Keys, folder: Path
) -> Timing:
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"input_ids": ids}) + "\n" for ids in prompts)
    )
    files = {"model": model, "input": folder / "rows.jsonl", "output": folder / "answers.jsonl"}
    where = {"device": options.device, "threads": torch.get_num_threads()}
    command = [options.programs / "hone", "predict", "--overwrite", *flags(keys | files | where)]
    libraries = {"LD_LIBRARY_PATH": options.library_path} if options.library_path else {}
    log = subprocess.run(
        command, env=os.environ | libraries, stderr=subprocess.PIPE, text=True
    ).stderr
    if not (took := re.search(r"rows? took (\S+) s", log)):
        raise SystemExit(log)
    lines = (folder / "answers.jsonl").read_text().splitlines()
    return sum(len(json.loads(line)["token_ids"]) for line in lines), float(took[1])


def run_transformers(model: Any, prompts: Prompts, keys: Keys) -> Timing:
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(row)) + row for row in prompts], device=model.device)
    sampling = {"do_sample": True, "top_k": 0} if "temperature" in keys else {"do_sample": False}
    started = time.perf_counter()
    answers = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **keys | sampling)[
        :, width:
    ].cpu()
    seconds = time.perf_counter() - started
    ends = torch.isin(answers, torch.tensor(model.generation_config.eos_token_id)).int()
    return int((ends.cumsum(1) - ends == 0).sum()), seconds


def memory_limit(model: Any) -> float:
    """The tokens a second at which reading the weights takes all of the measured bandwidth."""
    table = model.get_input_embeddings().weight
    unread = 0 if table is model.get_output_embeddings().weight else table.nbytes
    weights: int = sum(parameter.nbytes for parameter in model.parameters()) - unread
    values, seconds = torch.ones(weights // 4, device=model.device), []
    for _ in range(7):
        started = time.perf_counter()
        values.sum().item()
        seconds.append(time.perf_counter() - started)
    return 1 / statistics.median(seconds)


def run_llama_cpp(options: argparse.Namespace, model: Path, folder: Path) -> float | None:
    tools = HONE.parent.parent / "tools" / "conda" / "bin"
    program = shutil.which("llama-bench", path=f"{tools}:{os.environ['PATH']}")
    if not program or options.device != "cpu":
        return None
    file = folder / "model.gguf"
    export = [
        options.programs / "hone",
        "export",
        model,
        *flags({"format": "gguf", "type": "f32", "output": file}),
    ]
    subprocess.run(export, check=True, capture_output=True)
    sizes = [
        "-p",
        "0",
        "-n",
        str(options.tokens),
        "-t",
        str(torch.get_num_threads()),
        "-r",
        str(options.rounds),
    ]
    done = subprocess.run(
        [program, "-m", file, *sizes, "-o", "json"], check=True, capture_output=True
    )
    return float(json.loads(done.stdout)[0]["avg_ts"])


def compare(name: str, options: argparse.Namespace, model: Path, folder: Path) -> None:
    on_cpu = options.device == "cpu"
    prompts = write_chats(model, name) if on_cpu else draw_prompts(name)
    keys: Keys = {"max_new_tokens": options.tokens} | (
        {"temperature": 1.0} if name == "batch" and not on_cpu else {}
    )
    rounds = range(options.rounds)
    runs = {"Hone": [run_hone(options, model, prompts, keys, folder) for _ in rounds]}
    peer = AutoModelForCausalLM.from_pretrained(
        model, dtype=plain_loop.dtype_on(options.device)
    ).to(options.device)
    run_transformers(peer, prompts[:1], {"max_new_tokens": 2})
    runs["transformers"] = [run_transformers(peer, prompts, keys) for _ in rounds]
    rates: dict[str, float | None] = {
        who: statistics.median(tokens / seconds for tokens, seconds in timings)
        for who, timings in runs.items()
    }
    targets = (
        {"transformers": 3} if name == "batch" else {"The memory's limit": 0.7 if on_cpu else 0.8}
    )
    if name == "single":
        rates |= {
            "The memory's limit": memory_limit(peer),
            "llama.cpp": run_llama_cpp(options, model, folder),
        }
    for who, rate in rates.items():
        if rate and (ours := rates["Hone"]):
            tokens = runs[who][0][0] if who in runs else None
            lead = None if who == "Hone" else f"{ours / rate:.2f}"
            print_row([name, who, tokens, f"{rate:.1f}", lead, targets.get(who)])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("workloads", nargs="*", default=["batch", "single"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on a CPU")
    parser.add_argument("--shape", default="Llama 3.1 8B", help="on a GPU")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    keep_freed_memory()
    print_head("Workload", "Generator", "Tokens", "Tokens/s", "Hone's lead", "Target")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.device == "cpu":
            model = folder_of(options.model, "*.safetensors", *TOKENIZER_FILES)
        else:
            model, config = folder / "model", config_of(options.shape)
            config.eos_token_id = list(range(0, config.vocab_size, 64))
            write_weights(model, config, AutoModelForCausalLM)
        for workload in options.workloads:
            compare(workload, options, model, folder)


if __name__ == "__main__":
    main()
