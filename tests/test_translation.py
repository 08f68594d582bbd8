"""Models with an encoder: against Trainer, and through the command of run_translation.py."""

import json
import math
import shutil

import pytest
import sacrebleu
import torch
from pytest import approx
from transformers import AutoTokenizer

from support import oracle
from support.models import SMOLLM, edit_json, make_model, pretrained
from support.pairs import (
    EXAMPLE,
    FAMILIES,
    T5_SMALL,
    copying_rows,
    make_pair_model,
    make_translator,
    sentences,
)
from support.parity import compare
from support.programs import (
    ROOT,
    column,
    generate,
    hone,
    read_state,
    refusal,
    train,
    without_timings,
    write_rows,
)

PAIRS = dict(rows=copying_rows(30), held_out=copying_rows(9, seed=1))
COMMAND = f"""
    --train_file {EXAMPLE}/train.jsonl --validation_file {EXAMPLE}/validation.jsonl
    --test_file {EXAMPLE}/test.jsonl --overwrite_output_dir --max_train_samples 8
    --max_source_length 128 --max_target_length 128 --do_train --num_train_epochs 10
    --per_device_train_batch_size 4 --learning_rate 3e-4 --warmup_steps 8 --logging_steps 0
    --logging_strategy no --save_steps 2 --group_by_length --label_smoothing_factor 0.1 --adafactor
    --target_lang ro_RO --source_lang en_XX --do_eval --per_device_eval_batch_size 4
    --max_eval_samples 8 --val_max_target_length 128 --evaluation_strategy steps --eval_steps 2
    --do_predict --predict_with_generate
""".split()
VARIANTS = {
    "plain": "",
    "fp16": "--fp16",
    "apex": "--fp16 --fp16_backend=apex",
    "bf16": "--bf16",
    "8 bits": "--optim adamw_bnb_8bit --adafactor False --skip_memory_metrics 0",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_follows_trainer(tmp_path, family):
    compare(tmp_path, make_pair_model(tmp_path / "model", family), **PAIRS)


@pytest.mark.parametrize("family", ["marian", "mbart", "flan-t5"])
def test_lora_follows_trainer(tmp_path, family):
    model = make_pair_model(tmp_path / "model", family)
    adapter = oracle.make_adapter(tmp_path / "adapter", model)
    compare(tmp_path, model, adapter, only_hone=dict(gradient_checkpointing=True), **PAIRS)


def test_label_smoothing_and_adafactor_follow_trainer(tmp_path):
    model = make_pair_model(tmp_path / "model", "t5")
    compare(tmp_path, model, label_smoothing_factor=0.1, optim="adafactor", **PAIRS)


@pytest.fixture(scope="module", params=["Marian", "MBart"])
def translator(request, tmp_path_factory):
    return make_translator(tmp_path_factory.mktemp(request.param), request.param)


def assert_ran_as_the_script_does(out):
    state = read_state(out)
    losses = column(state, "eval_loss")
    assert len(losses) == 11 and all(map(math.isfinite, losses)) and losses[-1] < losses[0]
    assert [type(bleu) for bleu in column(state, "eval_bleu")] == 11 * [float]
    assert len((out / "generated_predictions.txt").read_text().splitlines()) == len(
        sentences("test")
    )
    assert {"predict_bleu", "predict_gen_len", "predict_loss"} < json.loads(
        (out / "predict_results.json").read_text()
    ).keys()
    return state


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_command_of_run_translation(tmp_path, translator, variant):
    hone(
        "run",
        *COMMAND,
        *VARIANTS[variant].split(),
        model_name_or_path=translator,
        output_dir=tmp_path,
    )
    summary = assert_ran_as_the_script_does(tmp_path)["log_history"][-1]
    assert ("train_mem_cpu_peaked_delta" in summary) == (variant == "8 bits")


def test_the_command_twice_on_one_worker(tmp_path, translator, service):
    states = []
    for out in (tmp_path / "first", tmp_path / "second"):
        name = service.hone("submit", *COMMAND, "--fp16", model=translator).stdout.strip()
        service.hone("wait", name)
        service.hone("download", name, output_dir=out)
        states.append(without_timings(assert_ran_as_the_script_does(out)))
    assert states[0] == states[1]


def translated_by_transformers(folder, texts, **settings):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = oracle.load(folder).generate(
        **tokenizer(texts, padding=True, return_tensors="pt"), **settings
    )
    # Where the padding token is 0, the beam search fills up with end tokens instead.
    is_filler = (tokens == tokenizer.eos_token_id) & (tokens == tokens.roll(1, 1))
    is_filler[:, 0] = False
    lengths = ((tokens != tokenizer.pad_token_id) & ~is_filler).sum(1)
    return [
        text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)
    ], lengths.double().mean().item()


def assert_scored_as_in_python(out, prefix="", **settings):
    sources, targets = zip(*(row["translation"].values() for row in sentences("test")), strict=True)
    answers, length = translated_by_transformers(
        out, [prefix + source for source in sources], **settings
    )
    assert (out / "generated_predictions.txt").read_text().splitlines() == answers
    references = list(targets)
    results = json.loads((out / "predict_results.json").read_text())
    assert results["predict_bleu"] == approx(
        sacrebleu.corpus_bleu(answers, [references]).score, rel=1e-9
    )
    assert results["predict_chrf"] == approx(
        sacrebleu.corpus_chrf(answers, [references]).score, rel=1e-9
    )
    assert results["predict_gen_len"] == approx(length)
    return sources, answers


@pytest.mark.parametrize("kind", ["Marian", "MBart", "MBart50"])
def test_the_result_translates_alike_wherever_it_is_loaded(tmp_path, kind):
    files = {f"{part}_file": EXAMPLE / f"{part}.jsonl" for part in ("train", "validation", "test")}
    keys = dict(
        source_lang="en_XX",
        target_lang="ro_RO",
        learning_rate=1e-2,
        num_train_epochs=5,
        num_beams=2,
    )
    keys |= dict(
        predict_with_generate=True, metric_for_best_model="bleu", load_best_model_at_end=True
    )
    out = tmp_path / "out"
    log = hone(
        "run", model=make_translator(tmp_path / "model", kind), **files, **keys, output_dir=out
    ).stderr
    state = read_state(out)
    assert state["best_metric"] == max(column(state, "eval_bleu")) > 10
    assert f"expected: {sentences('validation')[0]['translation']['ro']}" in log
    sources, answers = assert_scored_as_in_python(out, num_beams=2, max_length=128)
    assert generate(model=out, prompt=sources[0], num_beams=2)[0]["text"] == answers[0]


def test_a_generation_config_gives_the_language_and_the_length(tmp_path):
    model = make_translator(tmp_path / "model", "MBart")
    start = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("ro_RO")
    edit_json(model / "generation_config.json", decoder_start_token_id=start, max_new_tokens=4)
    text = sentences()[0]["translation"]["en"]
    assert [generate(model=model, prompt=text)[0]["text"]] == translated_by_transformers(
        model, [text]
    )[0]
    keys = dict(source_lang="en_XX", target_lang="ro_RO", predict_with_generate=True)
    hone("run", model=model, test_file=EXAMPLE / "test.jsonl", **keys, output_dir=tmp_path / "out")
    assert (
        json.loads((tmp_path / "out" / "predict_results.json").read_text())["predict_gen_len"] == 5
    )


def test_a_resume_is_exact_with_dropout(tmp_path):
    model = make_pair_model(tmp_path / "model", "marian", dropout=0.1, attention_dropout=0.1)
    rows = write_rows(tmp_path / "rows.jsonl", PAIRS["rows"])
    keys = dict(
        model=model, train_file=rows, validation_file=rows, max_steps=6, save_steps=3, eval_steps=3
    )
    keys |= dict(dtype="bf16", predict_with_generate=True, generation_max_length=8)
    whole = train(tmp_path / "whole", **keys)
    shutil.copytree(tmp_path / "whole" / "checkpoint-3", tmp_path / "out" / "checkpoint-3")
    assert without_timings(
        train(tmp_path / "out", resume_from_checkpoint=True, **keys)
    ) == without_timings(whole)
    weights = [(tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "out")]
    assert weights[0] == weights[1]


def test_t5_that_overflows_fp16_is_told_to_use_bf16(tmp_path):
    model = oracle.load(make_pair_model(tmp_path / "model", "t5"))
    with torch.no_grad():
        model.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e5
    model.save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "rows.jsonl", PAIRS["rows"])
    keys = dict(model=tmp_path / "model", output_dir=tmp_path / "out", backend="cpu")
    assert "use bf16" in refusal("run", "--fp16", **keys, train_file=rows, max_steps=2)
    assert "use bf16" in refusal("run", "--fp16", **keys, validation_file=rows)
    hone("run", "--bf16", **keys, train_file=rows, max_steps=2)


@pytest.mark.long
def test_t5_small_translates_as_in_transformers_and_learns_the_example(tmp_path, monkeypatch):
    prefix = "translate English to Romanian: "
    sources = [row["translation"]["en"] for row in sentences()[:4]]
    file = write_rows(tmp_path / "prompts.jsonl", [{"prompt": source} for source in sources])
    ours = generate(model=T5_SMALL, messages=file, source_prefix=prefix, num_beams=4)
    theirs, _ = translated_by_transformers(
        T5_SMALL, [prefix + source for source in sources], num_beams=4, max_new_tokens=256
    )
    assert [answer["text"] for answer in ours] == theirs

    monkeypatch.chdir(ROOT)
    hone("run", EXAMPLE / "job.yaml", output_dir=tmp_path / "out")
    before, after = column(read_state(tmp_path / "out"), "eval_bleu")
    assert after > before + 25
    assert_scored_as_in_python(tmp_path / "out", prefix, num_beams=4, max_length=128)


AWKWARD = [
    'It costs $3.50, or 1,000-2,000 lei ("net") &amp; more...',
    "well-known: a/b {c} [d] e_f@g.h; it's 5.",
    "Ünïcode — 世界 and\u00a0a hard space!?",
    ".5 starts, ends 5. <skipped> &lt;b&gt; re-\nturn",
    "ok",
]


def test_a_decoders_answers_get_sacrebleus_scores(tmp_path):
    model = make_model(tmp_path / "model", vocab_size=49152, tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(pretrained(SMOLLM))
    tokenizer.save_pretrained(model)
    taught = [{"prompt": f"Say {index}", "completion": text} for index, text in enumerate(AWKWARD)]
    references = [text.replace("o", "0", 1).replace(" a", " the a") for text in AWKWARD]
    tested = [row | {"completion": text} for row, text in zip(taught, references, strict=True)]
    keys = dict(
        model=model, chat_template="none", predict_with_generate=True, generation_max_length=60
    )
    files = dict(
        train_file=write_rows(tmp_path / "a.jsonl", taught),
        test_file=write_rows(tmp_path / "b.jsonl", tested),
    )
    train(tmp_path / "out", **keys, **files, learning_rate=3e-2, max_steps=60, save_strategy="no")
    lines = (tmp_path / "out" / "generated_predictions.txt").read_text().splitlines()
    assert lines == [text.replace("\n", " ") for text in AWKWARD]
    results = json.loads((tmp_path / "out" / "predict_results.json").read_text())
    assert results["predict_bleu"] == approx(
        sacrebleu.corpus_bleu(AWKWARD, [references]).score, rel=1e-9
    )
    assert results["predict_chrf"] == approx(
        sacrebleu.corpus_chrf(AWKWARD, [references]).score, rel=1e-9
    )
