"""Rows, tiny models and oracles for the methods beside supervised tuning."""

import random
import string
import tempfile

import torch
import trl
from datasets import Dataset
from peft import PeftModel
from pytest import approx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from support.families import FAMILIES, VOCABULARY, of_text_model
from support.models import make_model
from support.programs import column

SPECIAL = ["<pad>", "<s>", "</s>", "<user>", "<assistant>", "<system>", "<unk>"]
WORDS = [first + second for first in "bcdfghklmnpr" for second in "aeiou"]
assert len(SPECIAL + WORDS) == VOCABULARY
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
BERT = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=64,
    pad_token_id=0,
)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
ENCODERS = {
    "bert": BERT | NO_DROPOUT,
    "roberta": BERT | NO_DROPOUT | dict(type_vocab_size=1),
    "distilbert": dict(
        BERT, hidden_dim=48, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0
    ),
    "modernbert": dict(
        BERT,
        num_hidden_layers=3,
        local_attention=6,
        classifier_pooling="mean",
        **dict.fromkeys(("bos_token_id", "cls_token_id"), 1),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
    ),
}


def save_tokenizer(folder, template=None, encloses=False, pad_token="<pad>"):
    """A word is a token. For an encoder, it `encloses` its texts in special tokens."""
    numbers = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    words = Tokenizer(models.WordLevel(numbers, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.decoder = decoders.WordPiece()
    words.add_special_tokens(SPECIAL)
    if encloses:
        words.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    tokens = dict(bos_token="<s>", eos_token="</s>", pad_token=pad_token)
    PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template, **tokens
    ).save_pretrained(folder)
    return folder


def save_qwen2_tokenizer(folder, template, pad_token):
    """A letter is a token, since transformers takes any tokenizer of this family for BPE."""
    numbers = {piece: n for n, piece in enumerate([*SPECIAL, "Ġ", *string.ascii_lowercase])}
    tokens = dict(eos_token="</s>", unk_token="<unk>", pad_token=pad_token)
    Qwen2Tokenizer(numbers, [], chat_template=template, **tokens).save_pretrained(folder)
    return folder


def make_writer(folder, family="llama", template=TEMPLATE, **changes):
    return save_tokenizer(make_model(folder, family, **changes), template)


def make_scorer(folder, family, labels=1, template=TEMPLATE, pad_token="<pad>", **changes):
    """With a head of scores, so that Hone and its oracle start from the same one."""
    torch.manual_seed(0)
    if family in ENCODERS:
        settings = ENCODERS[family] | changes
    else:
        padding = of_text_model(family, pad_token_id=0 if pad_token else None)
        settings = FAMILIES[family] | padding | changes
    config = AutoConfig.for_model(**{"model_type": family} | settings, num_labels=labels)
    model = AutoModelForSequenceClassification.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter) - (4 if name.endswith("A_log") else 0)
    model.save_pretrained(folder)
    if family == "qwen2":
        return save_qwen2_tokenizer(folder, template, pad_token)
    return save_tokenizer(folder, template, family in ENCODERS, pad_token)


def load_scorer(folder, adapter=None):
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def sentence(draw, least, most, words=WORDS):
    return " ".join(draw.choices(words, k=draw.randint(least, most)))


def pairs(count, seed=0, chats=True):
    """The chosen answers have words of the vocabulary's first part."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        texts = dict(
            prompt=sentence(draw, 3, 14),
            chosen=sentence(draw, 1, 8, WORDS[:40]),
            rejected=sentence(draw, 1, 8, WORDS[20:]),
        )
        roles = {name: "user" if name == "prompt" else "assistant" for name in texts}
        rows.append(
            {
                name: [{"role": roles[name], "content": text}] if chats else " " + text
                for name, text in texts.items()
            }
        )
    return rows


def prompts(count, seed=0, chats=True):
    """Each has a word that a reward may ask for."""
    return [
        {"prompt": row["prompt"], "word": WORDS[index % len(WORDS)]}
        for index, row in enumerate(pairs(count, seed, chats))
    ]


def train_in_trl(method, model, folder, rows, held_out, beside=None, **settings):
    """Trains `model` in place with the tokenizer of that folder, and returns its TrainerState.

    `beside` has the trainer's further arguments, such as a reference.
    """
    names = dict(
        sft="SFT", dpo="DPO", kto="KTO", reward="Reward", grpo="GRPO", distill="Distillation"
    )
    name = names[method]
    options = dict(
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        per_device_eval_batch_size=len(held_out),
    )
    with tempfile.TemporaryDirectory() as output:
        trainer = getattr(trl, name + "Trainer")(
            model,
            **beside or {},
            args=getattr(trl, name + "Config")(output, **options | settings),
            train_dataset=Dataset.from_list(rows),
            eval_dataset=Dataset.from_list(held_out),
            processing_class=AutoTokenizer.from_pretrained(folder),
        )
        trainer.train()
    return vars(trainer.state)


def assert_same_log(ours, theirs, but=(), exact=("loss", "grad_norm", "eval_loss")):
    """Hone must have each figure of the oracle's, at each step. All but the `exact` may be 0."""
    names = {name for entry in theirs["log_history"] for name in entry}
    names = {name for name in names if not name.endswith(("_second", "runtime", "_time", "flos"))}
    assert len(column(theirs, "loss")) >= 10
    for name in sorted(
        names - {"eval_num_tokens", *but}, key=lambda name: (name not in exact, name)
    ):
        wanted = approx(column(theirs, name), rel=1e-4, abs=0 if name in exact else 1e-5)
        assert column(ours, name) == wanted, (
            f"{name}: {column(ours, name)}, not {column(theirs, name)}"
        )
