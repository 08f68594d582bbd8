"""Memory is predicted, planned for, and recovered from."""

import json
import random
import re
import shutil

import pytest
from pytest import approx

from support.families import FAMILIES
from support.methods import make_scorer
from support.models import make_model
from support.pairs import FAMILIES as WITH_ENCODER
from support.pairs import make_pair_model
from support.programs import column, eventually, hone, outcome_of, read_state, train, write_rows

DECODER = dict(
    vocab_size=1000,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=6,
    max_position_embeddings=512,
)
SHAPES = {
    "llama": DECODER,
    "mistral": dict(DECODER, num_key_value_heads=4, head_dim=32, sliding_window=4096),
    "qwen3": dict(DECODER, head_dim=64),
    "phi3": dict(DECODER, resid_pdrop=0.1),
    "olmo2": DECODER,
    "gemma2": dict(DECODER, head_dim=32),
    "gemma4_text": dict(DECODER, num_hidden_layers=5, vocab_size_per_layer_input=1000),
    "gemma4_moe": dict(DECODER, num_hidden_layers=2, num_experts=8, moe_intermediate_size=64),
    "qwen3_5_text": dict(
        DECODER, num_hidden_layers=3, head_dim=64, linear_key_head_dim=32, linear_value_head_dim=32
    ),
    "qwen3_moe": dict(DECODER, head_dim=32, num_experts=8, moe_intermediate_size=64),
    "gpt_oss": dict(DECODER, intermediate_size=128),
    "gpt2": dict(
        vocab_size=1000, n_embd=128, n_layer=6, n_positions=512, attn_pdrop=0.1, resid_pdrop=0.1
    ),
    "marian": dict(
        vocab_size=1000,
        d_model=128,
        encoder_ffn_dim=512,
        decoder_ffn_dim=512,
        dropout=0.1,
        max_position_embeddings=512,
    ),
    "t5": dict(vocab_size=1000, d_model=128, d_kv=32, d_ff=512, num_layers=3, dropout_rate=0.1),
}


def job_for(folder, family, **keys):
    draw = random.Random(0)

    def ids():
        return draw.choices(range(3, 1000), k=draw.randrange(40, 160))

    encodes = family in WITH_ENCODER
    rows = [{"input_ids": ids()} | ({"labels": ids()} if encodes else {}) for _ in range(12)]
    shape = SHAPES.get(family) or shape_of(family)
    model = (make_pair_model if encodes else make_model)(folder / "model", family, **shape)
    rows_file = write_rows(folder / "rows.jsonl", rows)
    return (
        dict(
            model=model,
            train_file=rows_file,
            per_device_train_batch_size=6,
            max_steps=2,
            backend="cpu",
        )
        | keys
    )


def predicted(keys, **flags):
    return json.loads(hone("check", "--json", **keys, **flags).stdout)["memory"]["cpu"]


def peak_of(cluster, name):
    cluster.hone("wait", name)
    return cluster.events(name, "metrics")[-1]["peak_memory_bytes"]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *((family, {}) for family in SHAPES),
        *((family, dict(lora_r=8, dtype="bf16")) for family in SHAPES),
        ("llama", dict(use_peft=True)),
        ("qwen3_moe", dict(gradient_checkpointing=True, lora_r=8, load_in_4bit=True)),
        ("gemma4_text", dict(gradient_checkpointing=True, lora_r=8)),
        ("llama", dict(gradient_checkpointing=True, optim="adamw_8bit")),
        ("llama", dict(gradient_checkpointing=True, lora_r=8, load_in_4bit=True)),
        (
            "llama",
            dict(
                max_tokens_per_pass=1,
                optim="galore_adamw",
                optim_target_modules="mlp",
                optim_args="rank=8",
            ),
        ),
        ("t5", dict(gradient_checkpointing=True, optim="adafactor")),
    ],
    ids=str,
)
def test_the_prediction_is_within_a_tenth_of_the_peak(tmp_path, service, family, keys):
    keys = job_for(tmp_path, family, **keys)
    parts = predicted(keys)
    assert parts["peak_bytes"] == approx(peak_of(service, service.submit(**keys)), rel=0.1)


@pytest.mark.parametrize(
    ("method", "family", "keys"),
    [
        ("dpo", "llama", {}),
        ("dpo", "qwen3_5_text", dict(lora_r=8)),
        ("kto", "llama", dict(lora_r=8, dtype="bf16")),
        ("reward", "llama", dict(lora_r=8, load_in_4bit=True)),
        ("classify", "bert", {}),
        ("classify", "modernbert", dict(lora_r=8)),
    ],
    ids=str,
)
def test_so_it_is_for_each_method(tmp_path, service, method, family, keys):
    draw = random.Random(0)
    lengths = dict(prompt_ids=90, chosen_ids=40, rejected_ids=40)
    rows = [
        {
            name: draw.choices(range(3, 1000), k=draw.randint(n // 2, n))
            for name, n in lengths.items()
        }
        for _ in range(12)
    ]
    keys = job_for(tmp_path, "llama" if method == "classify" else family, method=method, **keys)
    if method == "classify":
        rows = [{"input_ids": row["prompt_ids"], "label": n % 2} for n, row in enumerate(rows)]
        dropout = dict(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
        keys["model"] = make_scorer(tmp_path / "encoder", family, 2, **DECODER | dropout)
    write_rows(keys["train_file"], rows)
    assert predicted(keys)["peak_bytes"] == approx(
        peak_of(service, service.submit(**keys)), rel=0.1
    )


@pytest.mark.parametrize(
    "keys",
    [
        dict(method="grpo", beta=0.1),
        dict(method="grpo", lora_r=8, steps_per_generation=2, gradient_checkpointing=True),
        dict(method="distill", lora_r=8),
    ],
    ids=str,
)
def test_so_it_is_for_answers_that_run_to_their_limit(tmp_path, service, keys):
    keys = job_for(tmp_path, "llama", max_completion_length=60, **keys)
    (keys["model"] / "generation_config.json").write_text('{"eos_token_id": []}')
    if keys["method"] == "grpo":
        keys |= dict(num_generations=3, graders=dict(type="regex", pattern="1"))
    else:
        keys |= dict(
            teacher_model_name_or_path=make_model(tmp_path / "teacher", "gpt2", **SHAPES["gpt2"])
        )
    assert predicted(keys)["peak_bytes"] == approx(
        peak_of(service, service.submit(**keys)), rel=0.1
    )


@pytest.mark.long
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - SHAPES.keys()))
@pytest.mark.parametrize("keys", [{}, dict(lora_r=8, dtype="bf16")], ids=str)
def test_so_it_is_for_every_other_family(tmp_path, service, family, keys):
    keys = job_for(tmp_path, family, **keys)
    parts = predicted(keys)
    assert parts["peak_bytes"] == approx(peak_of(service, service.submit(**keys)), rel=0.1)


def shape_of(family):
    """A tiny model's blocks, at the widths of the others."""
    room = {key: size for key, size in DECODER.items() if key != "num_hidden_layers"}
    text = FAMILIES[family].get("text_config")
    if text is None:
        return room
    return {"text_config": text | room | dict(vocab_size_per_layer_input=1000)}


def test_the_plan_recomputes_only_what_it_must_and_fits(tmp_path, cluster):
    keys = job_for(tmp_path, "llama", lora_r=4, lora_dropout=0.1)
    least = predicted(keys)["smallest_device_bytes"]
    plans = {
        size: predicted(keys, max_device_memory=size)
        for size in (least, least * 13 // 10, 4 * least)
    }
    counts = [plan["recomputed_blocks"] for plan in plans.values()]
    assert counts[0] > counts[1] > counts[2] == 0

    roomy = train(tmp_path / "roomy", **keys)
    for size, plan in plans.items():
        worker = cluster.start_worker(max_device_memory=size)
        name = cluster.submit(**keys)
        assert plan["peak_bytes"] == approx(peak_of(cluster, name), rel=0.1)
        assert "ran out of memory" not in cluster.hone("logs", name).stdout
        state = outcome_of(cluster, name)["state"]
        assert column(state, "grad_norm") == approx(column(roomy, "grad_norm"), rel=1e-5)
        worker.terminate()
        worker.wait()


def test_a_step_that_runs_out_is_done_again_in_pieces_and_resumes_exactly(tmp_path, cluster):
    keys = job_for(
        tmp_path,
        "gpt2",
        max_steps=4,
        save_steps=2,
        max_tokens_per_pass=20_000,
        optim="schedule_free_adamw",
    )
    keys |= dict(
        validation_file=write_rows(tmp_path / "many.jsonl", 120 * [{"input_ids": 100 * [5]}])
    )
    cluster.start_worker(max_device_memory=predicted(keys)["peak_bytes"] * 2 // 3)
    name = cluster.submit(**keys)
    tight = outcome_of(cluster, name)
    log = cluster.hone("logs", name).stdout
    assert re.search(
        r"step 1 ran out of memory, and is done again with up to \d+ tokens a pass", log
    )
    assert "the evaluation ran out of memory" in log and "step 3 ran out" not in log
    assert cluster.ask("status", name)["attempt"] == 1
    roomy = train(tmp_path / "roomy", **keys)
    for figure in ("loss", "grad_norm", "eval_loss"):
        assert column(tight["state"], figure) == approx(column(roomy, figure), rel=1e-5)

    cluster.hone("download", name, step=2, output_dir=tmp_path / "saved")
    resumed = cluster.submit(**keys, resume_from_checkpoint=tmp_path / "saved" / "checkpoint-2")
    assert outcome_of(cluster, resumed)["weights"] == tight["weights"]


def test_a_job_that_fits_nowhere_is_told_what_would(tmp_path, cluster):
    keys = job_for(tmp_path, "llama", gradient_checkpointing=False)
    size = predicted(keys)["smallest_device_bytes"] * 2 // 3
    cluster.start_worker(max_device_memory=size)
    name = cluster.submit(**keys)
    obstacle = eventually(lambda: cluster.ask("status", name)["obstacle"])
    assert obstacle in hone("check", **keys, max_device_memory=size).stdout
    ways = re.findall(r"`(.+?)`", obstacle)
    assert ways
    for way in ways:
        changes = dict(setting.split(": ") for setting in way.split(", "))
        assert peak_of(cluster, cluster.submit(**keys | changes)) <= size
    assert cluster.ask("status", name)["state"] == "QUEUED"


def test_trainers_memory_figures(tmp_path):
    keys = job_for(tmp_path, "llama", max_tokens_per_pass=1)
    train(tmp_path / "out", **keys, skip_memory_metrics=False)
    summary = read_state(tmp_path / "out")["log_history"][-1]
    results = json.loads((tmp_path / "out" / "train_results.json").read_text())
    assert summary["train_mem_cpu_alloc_delta"] == results["train_mem_cpu_alloc_delta"]
    assert results["train_mem_cpu_alloc_delta"] > predicted(keys)["optimizer_bytes"]
    assert results["train_mem_cpu_peaked_delta"] > predicted(keys)["activations_bytes"] / 2
    shutil.rmtree(tmp_path / "out")
    assert "train_mem" not in str(train(tmp_path / "out", **keys))
