"""Tiny models with an encoder, their tokenizers, and Seq2SeqTrainer as their oracle."""

import io
import json
import random

import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from support.families import VOCABULARY
from support.models import copy_pretrained
from support.programs import ROOT, json_lines

T5_SMALL = "google-t5/t5-small"
EXAMPLE = ROOT / "examples" / "translation"

BART = dict(
    vocab_size=VOCABULARY,
    d_model=32,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=2,
    decoder_attention_heads=4,
    encoder_ffn_dim=48,
    decoder_ffn_dim=40,
    max_position_embeddings=128,
    dropout=0.0,
    pad_token_id=1,
    eos_token_id=2,
    forced_eos_token_id=2,
)
T5 = dict(
    model_type="t5",
    vocab_size=VOCABULARY,
    d_model=32,
    d_kv=16,
    d_ff=48,
    num_layers=3,
    num_decoder_layers=2,
    num_heads=4,
    relative_attention_num_buckets=8,
    relative_attention_max_distance=12,
    dropout_rate=0.0,
    decoder_start_token_id=0,
    eos_token_id=2,
)
MARIAN = dict(
    BART,
    model_type="marian",
    decoder_start_token_id=1,
    scale_embedding=True,
    activation_function="swish",
)
FAMILIES = {
    "bart": dict(BART, model_type="bart"),
    "mbart": dict(BART, model_type="mbart", scale_embedding=True, decoder_start_token_id=2),
    "marian": MARIAN,
    "marian, two vocabularies": dict(
        MARIAN, share_encoder_decoder_embeddings=False, decoder_vocab_size=70
    ),
    "t5": T5,
    "flan-t5": dict(T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
}


def make_pair_model(folder, family, **changes):
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(**FAMILIES[family] | changes))
    with torch.no_grad():
        if family == "flan-t5":
            model.lm_head.weight = torch.nn.Parameter(0.1 * model.lm_head.weight)
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) if parameter.requires_grad else 0
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias += 0.3 * torch.randn_like(model.final_logits_bias)
    model.save_pretrained(folder)
    return folder


def copying_rows(count, seed=0):
    """Each target is the start of its source, moved up by one."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        source = [rng.randrange(3, 20) for _ in range(rng.randrange(3, 24))]
        target = [token + 1 for token in source[: len(source) * 2 // 3]]
        rows.append({"input_ids": [*source, 2], "labels": [*target, 2]})
    return rows


def sentences(part="train"):
    return json_lines((EXAMPLE / f"{part}.jsonl").read_text())


def write_pieces(path, texts):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=150,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [pieces.id_to_piece(index) for index in range(3, pieces.get_piece_size())]


def write_tokenizer(folder, kind):
    """As the families' own repositories have them: without a tokenizer.json."""
    folder.mkdir(parents=True, exist_ok=True)
    sides = [[row["translation"][language] for row in sentences()] for language in ("en", "ro")]
    if kind == "Marian":
        pieces = [
            *write_pieces(folder / "source.spm", sides[0]),
            *write_pieces(folder / "target.spm", sides[1]),
        ]
        tokens = dict.fromkeys(["<unk>", "<pad>", "</s>", ">>ron<<", *pieces])
        (folder / "vocab.json").write_text(
            json.dumps({token: index for index, token in enumerate(tokens)})
        )
    elif kind == "T5":
        copy_pretrained(T5_SMALL, folder, "spiece.model")
    else:
        write_pieces(folder / "sentencepiece.bpe.model", sides[0] + sides[1])
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": f"{kind}Tokenizer"})
    )
    return folder


def make_translator(folder, kind):
    """A model of the family with the tokenizer `kind`, such as MBart50."""
    write_tokenizer(folder, kind)
    family = kind.lower().removesuffix("50")
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return make_pair_model(folder, family, vocab_size=len(AutoTokenizer.from_pretrained(folder)))
