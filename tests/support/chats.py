"""A conversation, models that take it, and what a check makes of rows."""

import json
import tempfile
from itertools import groupby
from pathlib import Path

import trl
from transformers import AutoTokenizer

from support.families import FAMILIES, of_text_model
from support.models import SMOLLM, pretrained
from support.programs import hone, json_lines

# TRL ships the templates of real models.
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
MARKERS = [
    *("<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "<|end|>", "[INST]", "[/INST]", "<think>", "</think>"),
]
CHAT = [
    {"role": "user", "content": "Héllo, 世界 🙂"},
    {"role": "assistant", "content": "First answer."},
    {"role": "user", "content": "And then?"},
    {"role": "assistant", "content": "Second  answer\nwith 12345."},
]


def write_config(folder, family):
    context = "n_positions" if family == "gpt2" else "max_position_embeddings"
    config = {"model_type": family, **FAMILIES[family]}
    config |= of_text_model(family, vocab_size=260_000, **{context: 2048})
    (folder / "config.json").write_text(json.dumps(config))


def make_chat_model(folder):
    """SmolLM2's tokenizer with the markers of other families. A check needs no weights."""
    tokenizer = AutoTokenizer.from_pretrained(pretrained(SMOLLM))
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    write_config(folder, "llama")
    return folder


class Check:
    """What `hone check` finds: the training `examples`, the `report` and the `log`."""

    def __init__(self, *words, **keys):
        with tempfile.NamedTemporaryFile() as dump:
            result = hone("check", "--json", *words, dump=dump.name, **keys)
            self.examples = json_lines(Path(dump.name).read_text())
        self.log = result.stderr
        self.report = json.loads(result.stdout)
        self.parts = {part["key"]: part for part in self.report["parts"]}
        self.train = self.parts["train_file"]


def learnt(tokenizer, example):
    runs = groupby(example["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for has_loss, run in runs if has_loss]
