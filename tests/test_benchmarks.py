"""Each benchmark runs at a tiny size, and prints figures that agree with each other."""

import dataclasses
import os
import re
import subprocess
import sys

import check
import compare
import cpu
import each_path
import families
import final_loss
import generation
import grpo
import images
import launches
import memory
import pytest
import random_models
import ranks
import sharing
import translation
from pytest import approx

from support.models import SMOLLM, copy_pretrained, make_model
from support.pairs import make_translator
from support.programs import BIN, ROOT, flags
from support.third_party import free_addresses


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a benchmark in this process, which has imported torch already, and gives its output."""
    monkeypatch.setenv("HONE_DEVICE", "cpu")
    # `datasets.map` in several processes leaves a copy in its place, which would keep the variable.
    monkeypatch.setattr(os, "environ", os.environ)

    def run_main(benchmark, *words, programs=BIN, **keys):
        arguments = [*map(str, words), *flags(programs=programs, **keys)]
        monkeypatch.setattr(sys, "argv", [benchmark.__file__, *arguments])
        capsys.readouterr()
        benchmark.main()
        return capsys.readouterr().out

    return run_main


@pytest.fixture(scope="module")
def chatting_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model(folder, vocab_size=49152, max_position_embeddings=512)
    copy_pretrained(SMOLLM, folder, "tokenizer.json", "tokenizer_config.json")
    return folder


@pytest.fixture
def tiny_shapes(monkeypatch):
    for name, (family, tied, *_) in random_models.SHAPES.items():
        monkeypatch.setitem(random_models.SHAPES, name, (family, tied, 1024, 64, 128, 2, 4, 2, 16))


def table(output):
    """The rows of the one Markdown table, by its columns' names."""
    lines = [line for line in output.splitlines() if line.startswith("|")]
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


def numbers(pattern, output):
    return [float(found) for found in re.findall(pattern, output)]


def test_cpu_trains_the_same_in_hone_and_both_peers(run, chatting_model):
    output = run(cpu, model=chatting_model, parts="peers", steps=2, batch_size=3, rounds=1)
    hone, trainer, loop = numbers(r"mean loss (\S+)", output)
    # Each draws its own adapter, which moves the second step's loss a little.
    assert [trainer, loop] == approx([hone, hone], rel=1e-4)
    assert re.findall(r"[\d.]+ times as fast as (.+) \(", output) == ["Trainer", "the plain loop"]


def test_cpu_gives_the_share_of_the_bare_rate(run, chatting_model):
    output = run(cpu, model=chatting_model, parts="share", matrix_size=128, job_steps=3, rounds=1)
    (bare,), (reached,) = (
        numbers(rf"{name}.*?: (\S+) GFLOP/s", output) for name in ("Bare", "Hone")
    )
    assert "Hone's 3 steps" in output and "Trainer" not in output
    assert numbers(r"reaches (\S+)%", output) == approx([100 * reached / bare], rel=0.01, abs=0.1)


def test_check_finds_the_tokens_that_every_peer_finds(run, chatting_model):
    output = run(check, model=chatting_model, rows=20)
    assert numbers(r"20 chats, (\d+) tokens", output)[0] > 20 * 10
    assert numbers(r"Hone: \S+ s, (\d+) MiB", output)[0] > 0
    assert len(re.findall(r"^  (rows|batches), .* s$", output, re.MULTILINE)) == 3
    assert "times as fast as the fastest" in output


def test_final_loss_compares_two_values_of_a_key(run, monkeypatch, chatting_model):
    monkeypatch.setattr(final_loss, "HONE", BIN / "hone")
    monkeypatch.setattr(final_loss, "STEPS", 4)
    monkeypatch.setattr(final_loss, "HELD_OUT", 4)
    output = run(final_loss, "learning_rate", "0", "0.01", programs=None, model=chatting_model)
    before, after, _ = table(output)
    assert before["0"] == before["0.01"] == after["0"]
    assert float(after["0.01"]) < float(after["0"])


def test_translation_trains_and_searches(run, tmp_path):
    model = make_translator(tmp_path / "model", "T5")
    output = run(translation, model=model, rows=2, batch_size=2, generation_max_length=4, rounds=1)
    assert re.findall(r"^(.+), (\w+): [\d.]+ s$", output, re.MULTILINE) == [
        (task, name) for task in ("Training", "Beam search") for name in ("Hone", "Trainer")
    ]
    assert len(numbers(r"Hone is (\S+) times as fast", output)) == 2


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("llava", marks=pytest.mark.long)])
def test_images_start_from_the_peers_loss(run, monkeypatch, family):
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2)
    work = images.WORKLOADS[family, "cpu"]
    text = work.text | sizes | dict(num_key_value_heads=2, num_hidden_layers=1)
    tower = work.tower | sizes | dict(out_hidden_size=32, num_heads=2)
    tiny = dataclasses.replace(work, text=text, tower=tower, sides=(64, 200), examples=2, steps=2)
    monkeypatch.setitem(images.WORKLOADS, (family, "cpu"), tiny)
    output = run(images, "cpu", "--family", family)
    ours, theirs = table(output)
    assert (ours["Trainer"], theirs["Trainer"]) == ("Hone", "stock")
    assert float(ours["First loss"]) == approx(float(theirs["First loss"]), abs=2e-4)
    assert "times as fast as the fastest peer" in output


def test_memory_predicts_each_case(run, tiny_shapes):
    rows = table(run(memory, "cpu"))
    assert [row["Shape"] for row in rows] == [shape for shape, *_ in memory.CASES["cpu"]]
    for row in rows:
        assert abs(float(row["Error"].rstrip("%"))) < 25 and float(row["Process"]) > 0, row


def test_ranks_end_with_one_loss_at_every_stage(run, tiny_shapes):
    rows = table(run(ranks, "cpu"))
    assert [row["Stage"] for row in rows] == list("0123")
    assert all(len(row["Each rank's"].split(", ")) == 3 for row in rows)
    losses = [float(row["Last loss"]) for row in rows]
    assert losses == approx(4 * losses[:1], abs=2e-5)


def test_ranks_plans_less_state_at_each_stage(run):
    rows = table(run(ranks, "plan"))
    for gpus in ("2", "8", "32"):
        states = [float(row["State"].split()[0]) for row in rows if row["GPUs"] == gpus]
        assert len(set(states)) == 4 and states == sorted(states, reverse=True)


@pytest.fixture
def run_compare(run, monkeypatch, tmp_path):
    monkeypatch.setenv("PEERS_MODEL", str(make_model(tmp_path / "model", "qwen3")))
    return lambda *words: run(compare, *words, peers=ROOT / "tests" / "peers")


def test_compare_sets_hone_beside_its_peers(run_compare):
    output = run_compare("chat", "--parts", "speed", "--variants", "stock", "absent")
    assert re.findall(r"No figure for (.+?):", output) == ["absent"]
    rows = {row["Trainer"]: row for row in table(output)}
    assert {"stock", "Hone, bf16", "Hone, fp8"} <= rows.keys()
    ours = rows["Hone, bf16"]
    assert ours["Lead over the fastest peer"] == f"{int(ours['Tokens/s']) / 100:.2f}"
    assert ours["Of the limit"] == f"{int(ours['Tokens/s']) / 1000:.0%}"


def test_compare_times_the_service(run_compare):
    output = run_compare("lora", "full", "--parts", "service", "--set", "dtype=fp32")
    assert re.search(r"99 steps take \S+ s with each watched", output)
    assert re.search(r"The first save stalls training for \S+ s", output)


def test_compare_times_the_start_and_profiles(run_compare):
    output = run_compare("chat", "--parts", "start", "profile")
    starts = re.findall(r"Submit to first step, (.+?):", output)
    assert starts == ["cold", *3 * ["after the same base"]]
    assert len(re.findall(r"ms +[\d.]+% +attention$", output, re.MULTILINE)) == 2


def test_families_starts_from_the_peers_loss(run, monkeypatch):
    sizes = dict(vocab_size=30_000, hidden_size=32, intermediate_size=32, num_attention_heads=4)
    config = sizes | dict(model_type="qwen3_moe", num_experts=8, moe_intermediate_size=16)
    monkeypatch.setitem(families.WORKLOADS, "tiny", families.Workload(config, 1, 1))
    ours, theirs = table(run(families, "tiny", steps=1, batch_size=2))
    assert float(ours["First loss"]) == approx(float(theirs["First loss"]), abs=2e-4)
    lead = float(ours["Tokens/s"]) / float(theirs["Tokens/s"])
    assert float(theirs["Hone's lead"]) == approx(lead, abs=0.02)


def test_sharing_starts_from_the_peers_loss(run, monkeypatch):
    monkeypatch.setitem(sharing.SHAPES["cpu"], "num_hidden_layers", 1)
    rows = table(run(sharing, "shared", "dpo", steps=1, batch_size=2))
    assert [row["Trainer"] for row in rows if row["Target"]] == ["The plain loop", "TRL"]
    for workload in ("shared", "dpo"):
        first = [float(row["First loss"]) for row in rows if row["Workload"] == workload]
        assert max(first) - min(first) <= 2e-4


def test_generation_writes_as_many_tokens_as_transformers(run, chatting_model):
    rows = table(run(generation, model=chatting_model, tokens=3, rounds=1))
    assert [row["Tokens"] for row in rows[:4]] == ["96", "96", "3", "3"]
    assert [row["Generator"] for row in rows if row["Target"]] == [
        "transformers",
        "The memory's limit",
    ]


def test_grpo_has_answers_as_long_as_trls(run, monkeypatch):
    monkeypatch.setitem(sharing.SHAPES["cpu"], "num_hidden_layers", 1)
    rows = table(run(grpo, "even", steps=1, batch_size=8, tokens=3))
    assert [(row["Trainer"], row["Tokens an answer"]) for row in rows] == [
        ("Hone", "3.0"),
        ("TRL", "3.0"),
    ]


def test_launches_counts_a_steady_step(run):
    rows = table(run(launches, "--cases", "Every weight", "Adafactor", width=64, tokens=64))
    assert [row["Waits"] for row in rows] == ["1", "2"]
    assert 0 < int(rows[0]["Launches"]) < int(rows[1]["Launches"])


@pytest.mark.long
def test_all_paths_pass_on_the_stand_in(run):
    rows = table(run(each_path, device="standin:h100", width=32, retry_rows=2))
    assert {row["Result"] for row in rows} == {"passed"}
    assert {row["Job"] for row in rows} > each_path.TRAINING.keys()


def test_each_path_passes_on_the_stand_in(run):
    jobs = ["fp8", "gpt2", "resume", "retry", "generation", "frozen_tower"]
    rows = table(run(each_path, "--only", *jobs, device="standin:a100", width=32, retry_rows=2))
    assert [row["Result"] for row in rows] == ["skipped", *5 * ["passed"]]


def test_kernel_bench_times_each_operation():
    rows = table(subprocess.check_output([BIN / "kernel-bench", "--rows=2"], text=True))
    assert {"SwiGLU, backward", "residual + LayerNorm", "NF4 to bf16"} <= {
        r["Operation"] for r in rows
    }
    assert all(float(row["ms"]) > 0 for row in rows)


def test_server_bench_goes_through_every_part(tmp_path):
    port, other = (address.split(":")[1] for address in free_addresses(2))
    size = dict(
        jobs=10, rounds=3, workers=2, events_per_second=20, seconds=1, checkpoint_size="1MiB"
    )
    command = [
        BIN / "server-bench",
        "--secure",
        *flags(port=port, http_port=other, steps=2000, fleet=3, **size),
    ]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)
    timed = re.findall(r"^(.+?) +median", output, re.MULTILINE)
    assert timed[:4] == ["claim", "list 100 jobs", "submit", "step to watcher"]
    assert timed[4:] == [f"page: {name}" for name in ("jobs", "no match", "curves", "log")]
    assert "stored 10 jobs" in output and "from 2 workers reached 4 watchers" in output
    assert "1 MiB up in" in output and "3 workers claimed as many jobs" in output
    assert len(re.findall(r" costs +[\d.]+ ms of hone-server", output)) == 5
    assert not list(tmp_path.iterdir())
