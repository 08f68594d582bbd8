"""Greedy and beam search give transformers' tokens."""

import pytest
import torch

from support import oracle
from support.families import VOCABULARY
from support.models import counting_rows, edit_json, make_model
from support.pairs import FAMILIES, copying_rows, make_pair_model
from support.programs import generate, refusal, train, write_rows


def half_trained(folder, family):
    """A random model never ends an answer, and a perfect one leaves beams nothing to do."""
    encodes = family in FAMILIES
    # transformers' beam search takes the size of the encoder's vocabulary for the decoder's.
    sizes = dict(decoder_vocab_size=VOCABULARY) if "two" in family else {}
    model = (make_pair_model if encodes else make_model)(folder / "model", family, **sizes)
    rows = write_rows(folder / "rows.jsonl", (copying_rows if encodes else counting_rows)(200))
    train(
        folder / "out",
        model=model,
        train_file=rows,
        learning_rate=1e-2,
        max_steps=250 if encodes else 40,
        save_strategy="no",
    )
    return folder / "out"


def assert_same_tokens(folder, **keys):
    model = oracle.load(folder)
    encodes = model.config.is_encoder_decoder
    rows = (copying_rows if encodes else counting_rows)(12, seed=1)
    prompts = [row["input_ids"] if encodes else row["input_ids"][:-3] for row in rows]
    file = write_rows(folder / "prompts.jsonl", [{"input_ids": prompt} for prompt in prompts])
    ours = [answer["token_ids"] for answer in generate(model=folder, messages=file, **keys)]
    theirs = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        [tokens] = model.generate(ids, attention_mask=torch.ones_like(ids), **keys).tolist()
        theirs.append(tokens[1 if encodes else len(prompt) :])
    assert ours == theirs
    return ours


@pytest.mark.parametrize("family", [*FAMILIES, "mistral", "gpt2", "qwen3_5_text"])
def test_each_family_greedy_and_with_four_beams(tmp_path, family):
    model = half_trained(tmp_path, family)
    greedy = assert_same_tokens(model, max_new_tokens=16)
    beams = assert_same_tokens(model, max_new_tokens=16, num_beams=4)
    assert greedy != beams and len({len(answer) for answer in greedy + beams}) > 1


def test_the_generation_config_is_honoured(tmp_path):
    model = half_trained(tmp_path, "bart")
    file = model / "generation_config.json"
    edit_json(file, max_length=14, _from_model_config=None)
    plain = file.read_text()
    seen = [assert_same_tokens(model)]
    first, second = seen[0][0][:2]
    for settings in [
        dict(
            num_beams=3,
            length_penalty=2.0,
            early_stopping=True,
            min_length=6,
            forced_bos_token_id=0,
        ),
        dict(num_beams=3, length_penalty=0.5, early_stopping="never", no_repeat_ngram_size=2),
        dict(num_beams=2, bad_words_ids=[[first], [second, second]], renormalize_logits=True),
        dict(num_beams=2, repetition_penalty=1.5, length_penalty=-1.0),
        dict(
            repetition_penalty=3.0,
            min_new_tokens=9,
            suppress_tokens=[second],
            begin_suppress_tokens=[first],
        ),
    ]:
        file.write_text(plain)
        edit_json(file, **settings)
        answers = assert_same_tokens(model)
        assert answers not in seen
        seen.append(answers)

    asked = dict(model=model, messages=model / "prompts.jsonl")
    assert "does not sample" in refusal("generate", **asked, num_beams=2, temperature=1)
    edit_json(file, num_beam_groups=2)
    assert "num_beam_groups is not supported" in refusal("generate", **asked)
    file.unlink()
    edit_json(model / "config.json", encoder_no_repeat_ngram_size=3)
    assert "encoder_no_repeat_ngram_size is not supported" in refusal("generate", **asked)
