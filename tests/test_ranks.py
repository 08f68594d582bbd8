"""The number of ranks and their stage change nothing but rounding."""

import json
import math
import re

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from support import oracle
from support.llava import make_llava, token_rows
from support.models import counting_rows, make_model
from support.pairs import copying_rows, make_pair_model, make_translator, sentences
from support.parity import assert_same_steps, compare
from support.programs import column, hone, refusal, train, write_rows

# An epoch's last step has one row, and so leaves ranks without any.
ROWS = counting_rows(31)
WIDE = dict(hidden_size=64, intermediate_size=128)


def on(ranks, stage, examples=6):
    return dict(
        num_processes=ranks, zero_stage=stage, per_device_train_batch_size=examples // ranks
    )


def compare_ranks(folder, model, keys, **more):
    compare(folder, model, only_hone=keys, **dict(rows=ROWS, per_device_train_batch_size=6) | more)


def weights_in(folder):
    files = [path for path in folder.glob("*.safetensors") if "optimizer" not in path.name]
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_follow_one_trainer_and_train_in_fp16(tmp_path, job, ranks, stage):
    compare_ranks(tmp_path, job["model"], on(ranks, stage))
    state = train(tmp_path / "half", **job | on(ranks, stage) | dict(max_steps=30, dtype="fp16"))
    losses = column(state, "loss")
    assert all(map(math.isfinite, losses)) and losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gpt2", on(3, 3)),
        ("qwen3", on(2, 3) | dict(gradient_checkpointing=True, max_tokens_per_pass=25)),
        ("mistral", on(2, 1) | dict(max_tokens_per_pass=25)),
        ("qwen2", on(3, 2) | dict(max_tokens_per_pass=25, offload_optimizer=True)),
        ("llama", on(2, 0) | dict(max_tokens_per_pass=25, offload_optimizer=True)),
    ],
    ids=str,
)
def test_each_family_follows_trainer_in_several_passes_and_offloaded(tmp_path, family, keys):
    compare_ranks(tmp_path, make_model(tmp_path / "model", family), keys)


@pytest.mark.parametrize(("family", "stage"), [("t5", 3), ("t5", 2), ("bart", 3), ("marian", 1)])
def test_a_model_with_an_encoder_follows_trainer(tmp_path, family, stage):
    model = make_pair_model(tmp_path / "model", family)
    compare_ranks(
        tmp_path, model, on(2, stage), rows=copying_rows(31), held_out=copying_rows(9, seed=1)
    )


@pytest.mark.parametrize("stage", [0, 3])
def test_lora_follows_peft(tmp_path, job, stage):
    compare_ranks(
        tmp_path,
        job["model"],
        on(3, stage),
        adapter=oracle.make_adapter(tmp_path / "adapter", job["model"]),
    )


@pytest.mark.parametrize(
    ("kind", "stage", "freezes_tower"),
    [("llava", 3, True), ("llava_next", 3, False), ("llava", 2, False), ("llava_next", 0, True)],
)
def test_llava_follows_trainer_where_ranks_have_no_image(tmp_path, kind, stage, freezes_tower):
    model = make_llava(tmp_path / "model", kind)
    rows = token_rows(tmp_path, model, [1, 0, 0, 0, 0, 0, *6 * [0], 1, 2, 1, 0, 1, 1, 1])
    held_out = token_rows(tmp_path, model, [1, 0, 0], seed=1)
    compare_ranks(
        tmp_path,
        model,
        on(2, stage) | dict(freeze_vision_tower=freezes_tower),
        rows=rows,
        held_out=held_out,
    )


@pytest.mark.parametrize(
    ("stage", "keys"),
    [
        (3, dict(lora_r=4, lora_dropout=0.2, load_in_4bit=True)),
        (2, dict(optim="adamw_8bit")),
        (1, dict(optim="schedule_free_adamw")),
        (3, dict(optim="sgd", optim_args="momentum=0.9")),
        (None, dict(optim="adafactor")),
        (0, dict(optim="galore_adamw", optim_target_modules="mlp", optim_args="rank=4")),
        (
            3,
            dict(load_best_model_at_end=True, greater_is_better=True, metric_for_best_model="loss"),
        ),
    ],
    ids=str,
)
def test_two_ranks_give_what_one_does(tmp_path, job, validation_file, stage, keys):
    keys = (
        job
        | keys
        | dict(
            model=make_model(tmp_path / "model", **WIDE),
            validation_file=validation_file,
            eval_steps=4,
        )
    )
    alone = train(tmp_path / "one", **keys | on(1, None))
    assert_same_steps(train(tmp_path / "two", **keys | on(2, stage)), alone, 1e-4)
    torch.testing.assert_close(
        weights_in(tmp_path / "two"), weights_in(tmp_path / "one"), atol=1e-3, rtol=0
    )


def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path, cluster, job):
    """With one row a step, only the first rank has gradients, and so only it can overflow."""
    cluster.start_worker(device="cpu,cpu")
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 9]}])
    runs = []
    for keys in (on(1, None), on(2, 2)):
        name = cluster.submit(**job | keys | dict(train_file=rows, dtype="fp16"))
        cluster.hone("wait", name)
        skips = re.findall(r"step \d+ overflowed fp16.*", cluster.hone("logs", name).stdout)
        runs.append(([step["loss"] for step in cluster.events(name, "metrics")], skips))
    losses, skips = runs[0]
    assert runs[0] == runs[1] and skips and losses[-1] < losses[0]


@pytest.mark.parametrize("stage", [0, 3])
def test_predictions_count_each_row_once_and_in_order(tmp_path, stage):
    rows = write_rows(tmp_path / "rows.jsonl", sentences("test")[:7])
    keys = dict(
        model=make_translator(tmp_path / "model", "Marian"),
        source_lang="en",
        target_lang="ro",
        backend="cpu",
    )
    keys |= dict(test_file=rows, predict_with_generate=True, num_beams=2, val_max_target_length=12)
    hone("run", **keys, output_dir=tmp_path / "one")
    hone("run", **keys, output_dir=tmp_path / "three", num_processes=3, zero_stage=stage)
    texts, results = (
        [(tmp_path / run / name).read_text() for run in ("one", "three")]
        for name in ("generated_predictions.txt", "predict_results.json")
    )
    assert texts[0] == texts[1] and texts[0].count("\n") == 7
    for name in ("predict_loss", "predict_chrf", "predict_gen_len"):
        assert json.loads(results[1])[name] == approx(json.loads(results[0])[name], rel=1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory, job):
    """The keys, the folder and the log of a job on two ranks at stage 3."""
    folder = tmp_path_factory.mktemp("saved")
    keys = job | on(2, 3, examples=4) | dict(save_steps=4)
    return keys, folder, train(folder, **keys)


def test_the_ranks_write_whole_tensors_and_resume_exactly(tmp_path, saved):
    keys, folder, _ = saved
    shards = sorted((folder / "checkpoint-4").glob("model-*.safetensors"))
    assert len(shards) == 2 and shards[0].stat().st_size == approx(
        shards[1].stat().st_size, rel=0.3
    )
    oracle.load(folder / "checkpoint-4")
    train(tmp_path, **keys, resume_from_checkpoint=folder / "checkpoint-4")
    torch.testing.assert_close(weights_in(tmp_path), weights_in(folder), atol=0, rtol=0)


@pytest.mark.parametrize(("ranks", "stage"), [(1, None), (3, 1), (2, 0)])
def test_a_checkpoint_resumes_on_other_ranks_with_its_examples_a_step(
    tmp_path, saved, ranks, stage
):
    keys, folder, whole = saved
    keys = keys | dict(
        num_processes=ranks, zero_stage=stage, resume_from_checkpoint=folder / "checkpoint-4"
    )
    log = hone("run", **keys, output_dir=tmp_path, backend="cpu", logging_steps=1).stderr
    assert (f"of 2 ranks; on {ranks} the job keeps its 4 examples a step" in log) == (ranks != 2)
    assert_same_steps(json.loads((tmp_path / "trainer_state.json").read_text()), whole, 1e-4)


def test_the_examples_a_step_outlast_a_second_resume(tmp_path, saved):
    keys, folder, whole = saved
    keys = keys | dict(num_processes=3, save_steps=6)
    train(tmp_path / "a", **keys, resume_from_checkpoint=folder / "checkpoint-4")
    state = train(tmp_path / "b", **keys, resume_from_checkpoint=tmp_path / "a" / "checkpoint-6")
    assert_same_steps(state, whole, 1e-4)


def test_the_best_model_outlasts_a_resume(tmp_path, job, validation_file):
    keys = job | on(2, 3) | dict(validation_file=validation_file, eval_steps=2, save_steps=2)
    keys |= dict(load_best_model_at_end=True, greater_is_better=True, metric_for_best_model="loss")
    train(tmp_path / "a", **keys)
    train(tmp_path / "b", **keys, resume_from_checkpoint=tmp_path / "a" / "checkpoint-6")
    best = weights_in(tmp_path / "a" / "checkpoint-2")
    torch.testing.assert_close(weights_in(tmp_path / "b"), best, atol=0, rtol=0)


def test_a_lora_checkpoint_does_not_grow_with_the_ranks(tmp_path, job):
    sizes = []
    for ranks in (1, 3):
        train(tmp_path / str(ranks), **job | on(ranks, 3), lora_r=8, save_steps=8)
        files = (tmp_path / str(ranks) / "checkpoint-8").glob("*.safetensors")
        sizes.append(sum(tensor.nbytes for path in files for tensor in load_file(path).values()))
    assert (
        sizes[0]
        == sizes[1]
        == 3 * sum(tensor.nbytes for tensor in weights_in(tmp_path / "1").values())
    )


@pytest.mark.parametrize(
    ("levels", "count"),
    [
        ({}, 1),
        (dict(log_level="debug", log_level_replica="debug"), 2),
        (dict(log_level="error", log_level_replica="debug"), 1),
        (dict(log_level="error", log_level_replica="error"), 0),
    ],
    ids=str,
)
def test_each_rank_logs_at_its_own_level(tmp_path, job, levels, count):
    result = hone("run", **job | levels, num_processes=2, output_dir=tmp_path, backend="cpu")
    assert (result.stdout + result.stderr).count("Running training") == count


def plan_for(keys):
    return json.loads(hone("check", "--json", **keys).stdout)["memory"]["cpu"]


def test_the_planner_takes_the_lowest_stage_that_fits_and_predicts_it(tmp_path, cluster, job):
    model = make_model(
        tmp_path / "model", hidden_size=128, intermediate_size=384, num_hidden_layers=24
    )
    keys = job | dict(
        model=model, num_processes=3, backend="cpu", max_steps=2, per_device_train_batch_size=1
    )
    sizes = [plan_for(keys | dict(zero_stage=stage))["smallest_device_bytes"] for stage in range(4)]
    assert sizes == sorted(set(sizes), reverse=True)
    for stage, size in enumerate(sizes):
        plan = plan_for(keys | dict(max_device_memory=size))
        worker = cluster.start_worker(device="cpu,cpu,cpu", max_device_memory=size)
        name = cluster.submit(**keys)
        assert cluster.ask("wait", name)["attempt"] == 1
        assert re.findall(r"3 ranks at ZeRO stage (\d)", cluster.hone("logs", name).stdout) == [
            str(stage)
        ]
        peak = cluster.events(name, "metrics")[-1]["peak_memory_bytes"]
        assert (plan["zero_stage"], plan["peak_bytes"]) == (stage, approx(peak, rel=0.1))
        worker.terminate()
        worker.wait()
    # So at stage 3 there was no room for the whole model beside a rank's own shares.
    shares = sum(plan[f"{part}_bytes"] for part in ("trained_weights", "gradients", "optimizer"))
    assert sizes[3] < shares + (model / "model.safetensors").stat().st_size


DEEPSPEED = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "overlap_comm": True},
    "train_batch_size": "auto",
}


@pytest.mark.parametrize(
    ("keys", "stage", "offloads"),
    [
        (dict(sharded_ddp="simple"), 1, False),
        (dict(sharded_ddp="zero_dp_3 offload"), 3, True),
        (dict(fsdp="shard_grad_op auto_wrap"), 2, False),
        (dict(fsdp="true", fsdp_config={"cpu_offload": True}), 3, True),
        (dict(deepspeed=DEEPSPEED), 2, True),
        (dict(offload_optimizer=True), 1, True),
    ],
    ids=str,
)
def test_other_trainers_keys_map_onto_stages(tmp_path, job, keys, stage, offloads):
    if "deepspeed" in keys:
        keys = dict(deepspeed=write_rows(tmp_path / "ds.json", [keys["deepspeed"]]))
    plan = plan_for(job | keys | dict(num_processes=2))
    assert (plan["zero_stage"], plan["optimizer_bytes"] == 0) == (stage, offloads)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (dict(fsdp="hybrid_shard"), "fsdp: 'hybrid_shard' is not supported"),
        (
            dict(
                deepspeed={"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}
            ),
            "zero_optimization.offload_param",
        ),
        (dict(deepspeed={"fp16": {"enabled": "auto", "loss_scale": 128}}), "deepspeed: fp16"),
        (dict(deepspeed={"bf16": {"enabled": False}}, dtype="bf16"), "deepspeed: bf16"),
        (dict(fsdp="full_shard offload", offload_optimizer=False), "but fsdp asks for it"),
        (dict(deepspeed={"tensor_parallel": {"autotp_size": 2}}), "deepspeed: tensor_parallel"),
        (
            dict(zero_stage=1, fsdp="full_shard"),
            "zero_stage asks for stage 1, and fsdp for stage 3",
        ),
        (
            dict(zero_stage=2, optim="adafactor"),
            "needs whole matrices, and so works only at stage 0",
        ),
    ],
    ids=str,
)
def test_what_does_not_map_is_refused_by_name(job, keys, words):
    assert words in refusal("check", **job | keys, num_processes=2)
