"""Packed rows are full, and only plain text sees across its rows."""

from itertools import accumulate, chain, combinations, pairwise

import pytest
from transformers import AutoTokenizer

from support import oracle
from support.chats import CHAT, Check
from support.models import counting_rows, make_model
from support.programs import column, refusal, train, write_rows

TEXTS = [f"Text number {number} goes {'on and ' * number}on." for number in range(12)]


def joined(examples, field="input_ids"):
    return list(chain.from_iterable(example[field] for example in examples))


def test_text_is_joined_and_cut(chat_model, examples_of):
    rows = [{"text": text} for text in TEXTS]
    ids = joined(examples_of(chat_model, rows))
    blocks = [ids[start : start + 16] for start in range(0, len(ids), 16)]
    wanted = [{"input_ids": block, "labels": block} for block in blocks]
    assert examples_of(chat_model, rows, packing=True, max_length=16) == wanted
    assert examples_of(chat_model, rows, block_size=16) == wanted
    assert examples_of(chat_model, rows, block_size=16, max_train_samples=2) == wanted[:2]
    assert len(examples_of(chat_model, rows * 9, packing=True)[0]["input_ids"]) == 1024


def test_running_text_keeps_its_line_feeds(tmp_path, chat_model):
    text = "\n\n".join(TEXTS)
    (tmp_path / "book.txt").write_text(text)
    found = Check(
        model=chat_model, train_file=tmp_path / "book.txt", block_size=16, keep_linebreaks=True
    )
    assert AutoTokenizer.from_pretrained(chat_model).decode(joined(found.examples)) == text


def rows_in(packed):
    bounds = [0, *accumulate(packed.get("seq_lengths", [len(packed["labels"])]))]
    fields = ("input_ids", "labels")
    return [{field: packed[field][a:b] for field in fields} for a, b in pairwise(bounds)]


def test_chats_go_in_whole(chat_model, examples_of):
    rows = [{"messages": [CHAT[0], {**CHAT[1], "content": text}]} for text in TEXTS]
    alone = examples_of(chat_model, rows)
    packed = examples_of(chat_model, rows, packing=True, max_length=200)
    assert sorted(chain(*map(rows_in, packed)), key=str) == sorted(alone, key=str)
    assert examples_of(chat_model, packed) == packed
    for one, other in combinations([len(example["labels"]) for example in packed], 2):
        assert max(one, other) <= 200 < one + other


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_packed_example_trains_as_a_batch_of_its_rows(tmp_path, family):
    rows = counting_rows(20)
    model, file = make_model(tmp_path / "model", family), write_rows(tmp_path / "rows.jsonl", rows)
    keys = dict(model=model, train_file=file, packing=True, max_length=64)
    packed = Check(**keys).examples
    steps = dict(
        per_device_train_batch_size=1, num_train_epochs=1, train_sampling_strategy="sequential"
    )
    state = train(tmp_path / "out", **keys, **steps, learning_rate=0, validation_file=file)

    reference = oracle.load(model)
    wanted = [oracle.loss(reference, rows_in(example)) for example in packed]
    assert 1 < len(wanted) < len(rows) / 2
    assert column(state, "loss") == pytest.approx(wanted, abs=1e-5)
    assert column(state, "eval_loss")[0] == pytest.approx(oracle.loss(reference, rows), abs=1e-5)


def test_keys_that_contradict_block_size(job):
    assert "block_size and max_length differ" in refusal("check", **job, block_size=8, max_length=9)
    assert "but packing is false" in refusal("check", **job, block_size=8, packing=False)
