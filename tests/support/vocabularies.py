"""Small tokenizers of each kind that the families have, learnt from a few texts."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

from support.pairs import sentences

TEXTS = [
    "Hello, world!",
    "Two  spaces\n\n\tand 12345 digits",
    "camelCase isn't SHOUTED, or/\nक्षत्रिय",
    "Héllo, 世界 🙂 it's",
    "x = f(y);\r\n  return",
]
# More than any of them has tokens.
ROWS = 704
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def by_case(after_a_word, number):
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [
        rf"[^\r\n\p{{L}}\p{{N}}]?{letters}{after_a_word}"
        for letters in (f"{upper}*{lower}+", f"{upper}+{lower}*")
    ]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


LLAMA3 = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
PATTERNS = {
    "qwen": QWEN,
    "qwen3.5": QWEN3_5,
    "llama 3": LLAMA3,
    "cl100k": LLAMA3,
    "tekken": by_case("", r"\p{N}"),
    "o200k": by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),
}
CLASSES = {"qwen": "Qwen2Tokenizer", "qwen3.5": "Qwen3_5Tokenizer", "cl100k": "GPT2Tokenizer"}


def learn(pre_tokenizer, **options):
    """The vocabulary and the merges."""
    texts = [*TEXTS[:3] * 3, *(text for row in sentences() for text in row["translation"].values())]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(texts, BpeTrainer(vocab_size=420, show_progress=False, **options))
    stored = json.loads(tokenizer.to_str())["model"]
    return stored["vocab"], [tuple(merge) for merge in stored["merges"]]


def of_bytes(kind):
    split = pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
    # Merges across words show any cut in a wrong place, unless whole words go without them.
    takes_words_whole = kind in ("llama 3", "tekken", "o200k")
    steps = pre_tokenizers.Sequence([split, as_bytes])
    learnt = learn(steps if takes_words_whole else as_bytes, initial_alphabet=as_bytes.alphabet())
    tokenizer = Tokenizer(models.BPE(*learnt, ignore_merges=takes_words_whole))
    tokenizer.pre_tokenizer, tokenizer.decoder = steps, decoders.ByteLevel()
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def of_pieces(kind):
    is_gemma = kind == "gemma"
    named = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"] if is_gemma else ["<unk>", "<s>", "</s>"]
    lines = pre_tokenizers.Split("\n", "isolated")
    words = pre_tokenizers.Metaspace(prepend_scheme="never" if is_gemma else "always")
    vocabulary, merges = learn(pre_tokenizers.Sequence([lines, words]), special_tokens=named)
    vocabulary |= {piece: len(vocabulary) + at for at, piece in enumerate([*BYTES, "▁▁"])}
    merges.append(("▁", "▁"))
    if not is_gemma:
        return LlamaTokenizer(vocabulary, merges, add_bos_token=True, legacy=True)
    tokenizer = GemmaTokenizer(vocabulary, merges)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 2)]
    )
    tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
    return tokenizer


def save_tokenizer(folder, kind, markers=("<|im_end|>",)):
    """`kind` is one of PATTERNS, `gemma`, or `pieces` for Llama 2's."""
    tokenizer = of_bytes(kind) if kind in PATTERNS else of_pieces(kind)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    assert len(tokenizer) < ROWS
    tokenizer.save_pretrained(folder)
    if kind in CLASSES:
        file = folder / "tokenizer_config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"tokenizer_class": CLASSES[kind]})
        )
