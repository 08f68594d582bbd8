"""Whole jobs on the GPU's branches, by the stand-in device, beside the plain twins on a CPU."""

import json
import re

import pytest
from pytest import approx

from support import cambrian, methods, pairs, standin, vlms
from support.families import each_family
from support.llava import make_llava, token_rows
from support.models import counting_rows, make_model
from support.parity import typed
from support.programs import (
    ROOT,
    Cluster,
    column,
    eventually,
    generate,
    hone,
    outcome_of,
    refusal,
    write_rows,
)

# The relative difference that rounding may make in a loss.
ROUNDING = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2, "fp8": 2e-2}
WITH_ENCODER = ("bart", "mbart", "marian", "t5")
WITH_IMAGES = ("llava", "llava_next")
SEEING = [
    f"{name} with images"
    for name in ("cambrian", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "idefics3")
]


class Fleet(Cluster):
    """Its workers start when a job first needs them, and their trainers stay warm."""

    def __init__(self, folder):
        super().__init__(folder)
        self.waits = standin.Log(folder / "waits.jsonl")
        self.started = set()

    def submit_on(self, card, ranks=1, **keys):
        label = f"{card}-{ranks}"
        if label not in self.started:
            self.started.add(label)
            device = ",".join(ranks * [card if card == "cpu" else f"standin:{card}"])
            self.start_worker(device=device, labels=label, env=self.waits.environment)
        self.waits.path.write_text("")
        return self.submit(**keys, worker_labels=label, num_processes=ranks)

    def train_on(self, card, **keys):
        """Returns the figures of each step, the log, and the host's waits."""
        name = self.submit_on(card, **keys)
        self.hone("wait", name)
        events = self.events(name)
        log = "\n".join(event["message"]["text"] for event in events if "message" in event)
        return [e["metrics"] for e in events if "metrics" in e], log, self.waits.take()

    def follows_the_cpu(self, card, dtype, only_there=None, only_here=None, **keys):
        steps, log, waits = self.train_on(card, **{"dtype": dtype} | keys | (only_there or {}))
        wanted, _, _ = self.train_on(
            "cpu", **keys | dict(dtype=dtype, kernels="plain") | (only_here or {})
        )
        assert "failed the self-test" not in log
        for figure, roundings in (("loss", 1), ("grad_norm", 10)):
            # The terms of GRPO's loss add up to about 0.
            if figure == "loss" and keys.get("method") == "grpo":
                continue
            # A step whose gradient overflows fp16 is skipped, and has no norm.
            both = [(one[figure], other[figure]) for one, other in zip(steps, wanted, strict=True)]
            got, right = zip(
                *(pair for pair in both if dtype != "fp16" or None not in pair), strict=True
            )
            assert got == approx(right, rel=roundings * ROUNDING[dtype]), figure
        return log, waits


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    cluster = Fleet(tmp_path_factory.mktemp("fleet"))
    yield cluster
    cluster.close()


@pytest.fixture
def small(job):
    return job | dict(max_steps=4, per_device_train_batch_size=2, save_strategy="no")


def job_for(folder, family):
    """With the dropout that the family's published models have."""
    model, rows, keys = folder / "model", counting_rows(8), {}
    if family in WITH_IMAGES:
        rows = token_rows(folder, make_llava(model, family), [1, 0, 2, 1] * 2)
    elif family == SEEING[0]:
        keys["vision_tower_aux_list"] = cambrian.make_towers(folder)
        cambrian.make_published(model, keys["vision_tower_aux_list"])
        rows = typed(cambrian.chat_rows(folder, model, [1, 1, 2, 0] * 2))
    elif family in SEEING:
        rows = typed(
            vlms.chat_rows(folder, vlms.make_vlm(model, family.split()[0]), [1, 1, 2, 0] * 2)
        )
    elif family in WITH_ENCODER:
        pairs.make_pair_model(
            model, family, **{"dropout_rate" if family == "t5" else "dropout": 0.1}
        )
        rows = pairs.copying_rows(8)
    else:
        make_model(
            model, family, **(dict(attn_pdrop=0.1, resid_pdrop=0.1) if family == "gpt2" else {})
        )
    return keys | dict(model=model, train_file=write_rows(folder / "rows.jsonl", rows))


def assert_only_the_delayed_read_waits(waits, steps=4):
    steady = [(wait["cause"], wait["still_queued"] > 0) for wait in standin.steady_steps(waits)]
    assert steady == (steps - 2) * [("event", True)]


@each_family(
    "llama",
    "phi3",
    "gpt2",
    "gemma2",
    "gemma4_text",
    "gpt_oss",
    "qwen3_5_moe_text",
    also=[*WITH_ENCODER, *WITH_IMAGES],
)
def test_each_family_trains_in_each_dtype_and_a_step_never_waits(tmp_path, fleet, small, family):
    keys = small | job_for(tmp_path, family)
    # Neighbouring families take LoRA in the other dtypes.
    for index, dtype in enumerate(ROUNDING, len(family)):
        more = dict(lora_r=4 if index % 2 else None)
        # A card has a delta net's inner gradients in fp16 too, and so skips more steps than a CPU.
        if dtype == "fp16" and family.startswith("qwen3_5"):
            more |= dict(learning_rate=0, max_steps=6)
        _, waits = fleet.follows_the_cpu("h100", dtype, **keys | more)
        assert_only_the_delayed_read_waits(waits, (keys | more)["max_steps"])
        assert "hone::kernels::CrossEntropy" in standin.launched(waits)
        assert ("aten::_scaled_mm" in standin.launched(waits)) == (dtype == "fp8")


@pytest.mark.parametrize(
    ("card", "dtype", "keys"),
    [
        ("h100", "bf16", dict(freeze_vision_tower=False)),
        pytest.param("h100", "fp32", dict(lora_r=4), marks=pytest.mark.long),
        pytest.param("t4", "fp16", dict(lora_r=4, load_in_4bit=True), marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.parametrize("family", SEEING)
def test_so_does_each_kind_of_tower(tmp_path, fleet, small, family, card, dtype, keys):
    keys = small | job_for(tmp_path, family) | keys | dict(train_sampling_strategy="sequential")
    _, waits = fleet.follows_the_cpu(card, dtype, **keys)
    assert_only_the_delayed_read_waits(waits)


@pytest.mark.parametrize(
    ("method", "family", "card", "dtype", "keys"),
    [
        ("dpo", "llama", "h100", "bf16", dict(lora_r=4)),
        ("dpo", "gemma2", "h100", "fp8", {}),
        ("kto", "qwen3_5_moe_text", "h100", "fp32", dict(lora_r=4)),
        ("reward", "qwen3", "t4", "fp16", dict(lora_r=4, load_in_4bit=True)),
        ("classify", "modernbert", "h100", "bf16", {}),
        ("classify", "bert", "t4", "fp32", {}),
    ],
    ids=str,
)
def test_so_does_each_method(tmp_path, fleet, small, method, family, card, dtype, keys):
    make = methods.make_writer if method in ("dpo", "kto") else methods.make_scorer
    rows = methods.pairs(8)
    if method == "classify":
        rows = [{"text": row["prompt"][0]["content"], "label": n % 3} for n, row in enumerate(rows)]
    files = dict(
        model=make(tmp_path / "model", family), train_file=write_rows(tmp_path / "rows.jsonl", rows)
    )
    keys = (
        small
        | files
        | keys
        | dict(method=method, per_device_train_batch_size=8, learning_rate=1e-4)
    )
    _, waits = fleet.follows_the_cpu(card, dtype, **keys)
    assert_only_the_delayed_read_waits(waits)
    assert ("hone::kernels::SumOverPaths" in standin.launched(waits)) == (method != "classify")


def test_so_do_the_methods_that_sample(tmp_path, fleet, small):
    """In fp32, where both devices sample the same answers."""
    rows = write_rows(tmp_path / "rows.jsonl", methods.prompts(8))
    keys = small | dict(
        model=methods.make_writer(tmp_path / "model"), train_file=rows, max_completion_length=4
    )
    grader = dict(type="text_similarity", evaluation_metric="fuzzy_match", reference="ba ca da")
    grpo = dict(method="grpo", graders=grader, num_generations=2, beta=0.1)
    teacher = methods.make_writer(tmp_path / "teacher", "gemma2")
    for own in (grpo, dict(method="distill", teacher_model_name_or_path=teacher, beta=0.5)):
        _, waits = fleet.follows_the_cpu("h100", "fp32", temperature=0.8, **keys | own)
        launched = " ".join(standin.launched(waits))
        assert "PagedAttention" in launched and "Sampling" in launched
        assert ("Divergence" in launched) == (own is not grpo)


@pytest.mark.parametrize(
    ("card", "dtype", "attention"),
    [("t4", "fp16", "efficient"), ("a100", "bf16", "flash"), ("b200", "bf16", "flash")],
)
def test_each_card_gets_the_tuned_path_that_it_can_run(fleet, small, card, dtype, attention):
    log, waits = fleet.follows_the_cpu(card, dtype, dict(dtype="auto"), **small)
    assert re.search(rf"^{dtype} on cuda:", log, re.MULTILINE)
    kernels = {"hone::kernels::NormBackward", "hone::kernels::SwigluBackward"}
    libraries = {f"aten::_{attention}_attention_backward", "aten::addmm.dtype_out"}
    assert kernels | libraries <= standin.launched(waits)
    assert_only_the_delayed_read_waits(waits)


@pytest.mark.parametrize(
    "keys",
    [
        dict(family="marian", optim="adafactor"),
        dict(family="llama", lora_r=4, load_in_4bit=True, optim="adamw_8bit"),
        dict(family="llava", gradient_checkpointing=True),
    ],
    ids=str,
)
def test_another_makers_card_needs_neither_fp64_nor_nvidias_libraries(tmp_path, fleet, small, keys):
    keys = small | job_for(tmp_path, keys["family"]) | keys | dict(family=None)
    log, waits = fleet.follows_the_cpu("other", "fp32", **keys, validation_file=keys["train_file"])
    assert re.search(r"^kernels: linear$", log, re.MULTILINE)
    assert not [name for name in standin.launched(waits) if re.search("hone|fused|attention", name)]


@pytest.mark.parametrize(
    ("keys", "waits_a_step"),
    [
        (dict(lora_r=4, lora_dropout=0.1, load_in_4bit=True), 1),
        (
            dict(lora_r=4, use_dora=True, lora_dropout=0.1, load_in_8bit=True, loraplus_lr_ratio=4),
            1,
        ),
        (dict(lora_r=4, trainable_token_indices=[3, 4, 9], neftune_noise_alpha=5), 1),
        (dict(optim="adamw_8bit", gradient_checkpointing=True, max_tokens_per_pass=1), 1),
        (dict(optim="adafactor"), 2),
        (dict(optim="schedule_free_adamw"), 2),
        (dict(optim="sgd", optim_args="momentum=0.9"), 2),
        (dict(optim="galore_adamw", optim_target_modules="mlp", optim_args="rank=4"), 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("kernels", ["tuned", "plain"])
def test_each_way_to_train(tmp_path, fleet, small, keys, waits_a_step, kernels):
    keys = small | keys | dict(model=make_model(tmp_path, hidden_size=64, intermediate_size=128))
    _, waits = fleet.follows_the_cpu("h100", "fp32", dict(kernels=kernels), **keys)
    assert len(standin.steady_steps(waits)) == 2 * waits_a_step


@pytest.mark.parametrize("optim", ["adamw_torch", "schedule_free_adamw"])
def test_an_offloaded_optimizer_works_while_its_copies_run(fleet, small, optim):
    keys = small | dict(offload_optimizer=True, optim=optim)
    _, waits = fleet.follows_the_cpu("h100", "bf16", **keys)
    causes = [wait["cause"] for wait in standin.steady_steps(waits)]
    # One read of the step's scalars; the gradients of three units arrive by events.
    assert causes.count("event") >= 3 * causes.count("copy to the host") > 0
    assert optim != "adamw_torch" or "copy to the device" not in causes


@pytest.mark.parametrize(
    ("experiment", "taken", "left"),
    [
        ("cudnn_attention", "aten::_scaled_dot_product_cudnn_attention_backward", "flash"),
        ("flash_attention", "aten::_flash_attention_backward", "cudnn"),
    ],
)
def test_a_variant_of_attention_can_be_forced(tmp_path, fleet, small, experiment, taken, left):
    rows = [{"input_ids": [3 + (start * i) % 64 for i in range(64)]} for start in range(8)]
    keys = small | dict(train_file=write_rows(tmp_path / "rows.jsonl", rows))
    _, waits = fleet.follows_the_cpu("h100", "bf16", dict(experiments=experiment), **keys)
    assert taken in standin.launched(waits) and left not in str(standin.launched(waits))


@pytest.mark.parametrize("experiment", ["wide_lora", "plain_lora"])
def test_a_variant_of_lora_can_be_forced(fleet, small, experiment):
    log, waits = fleet.follows_the_cpu(
        "h100", "bf16", dict(experiments=experiment), **small, lora_r=4
    )
    assert ("wide_lora" in log) == (experiment == "wide_lora")
    assert_only_the_delayed_read_waits(waits)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_ranks_wait_for_each_collective(fleet, small, stage):
    keys = small | dict(dtype="fp32", max_tokens_per_pass=1)
    alone, _, _ = fleet.train_on("cpu", **keys | dict(per_device_train_batch_size=4))
    together, _, waits = fleet.train_on("h100", ranks=2, **keys, zero_stage=stage)
    assert "nccl" in standin.launched(waits)
    for figure in ("loss", "grad_norm"):
        assert [step[figure] for step in together] == approx([s[figure] for s in alone], rel=1e-4)


@pytest.mark.parametrize(
    "keys", [dict(dtype="fp8"), dict(lora_r=4, experiments="wide_lora")], ids=str
)
def test_a_resume_ends_with_the_same_bytes(tmp_path, fleet, job, validation_file, keys):
    keys = job | keys | dict(max_steps=4, save_steps=2, validation_file=validation_file)
    first = fleet.submit_on("h100", **keys)
    whole = outcome_of(fleet, first)
    fleet.hone("download", first, step=2, output_dir=tmp_path)
    keys |= dict(resume_from_checkpoint=tmp_path / "checkpoint-2", experiments=None)
    assert outcome_of(fleet, fleet.submit_on("h100", **keys))["weights"] == whole["weights"]


@pytest.mark.parametrize("flags", [dict(num_beams=2), dict(temperature=0.7, top_p=0.9)], ids=str)
def test_generation_gives_the_cpus_answers(tmp_path, job, flags):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6, 7][:n]} for n in (1, 3)])
    keys = flags | dict(model=job["model"], messages=prompts, max_new_tokens=6, dtype="fp32")
    assert generate(**keys, device="standin") == generate(**keys, device="cpu")


def long_rows_job(folder, **keys):
    rows = [{"input_ids": [3 + (start * i) % 64 for i in range(100)]} for start in range(4)]
    model = make_model(folder / "model", hidden_size=64, intermediate_size=256, num_hidden_layers=4)
    rows_file = write_rows(folder / "rows.jsonl", rows)
    return (
        dict(model=model, train_file=rows_file, max_steps=1, per_device_train_batch_size=4) | keys
    )


@pytest.mark.parametrize(
    "keys",
    [
        dict(),
        dict(dtype="fp32"),
        dict(dtype="fp8"),
        dict(lora_r=8),
        dict(gradient_checkpointing=True),
    ],
    ids=str,
)
def test_the_prediction_for_a_gpu_is_within_a_tenth_of_the_peak(tmp_path, fleet, keys):
    keys = long_rows_job(tmp_path, **keys)
    # The prediction is for the variants that a card is expected to take.
    keys["experiments"] = "wide_lora" if "lora_r" in keys else None
    predicted = json.loads(hone("check", "--json", **keys).stdout)["memory"]["cuda"]["peak_bytes"]
    steps, _, _ = fleet.train_on("h100", **keys)
    assert predicted == approx(steps[-1]["peak_memory_bytes"], rel=0.1)


def test_a_card_that_others_have_filled_is_planned_for_and_a_step_is_retried(
    tmp_path, cluster, fleet
):
    keys = long_rows_job(tmp_path, dtype="fp32", gradient_checkpointing=True)
    roomy, _, _ = fleet.train_on("h100", **keys)
    left = roomy[-1]["peak_memory_bytes"] * 9 // 10
    # The verdict is cached by now, so the self-test needs none of that memory.
    cluster.start_worker(device="standin", env={"STANDIN_TAKEN_BYTES": str(80 * 2**30 - left)})
    for forced, retried in ((None, False), (1000, True)):
        name = cluster.submit(**keys, max_tokens_per_pass=forced)
        state = outcome_of(cluster, name)["state"]
        log = cluster.hone("logs", name).stdout
        assert "from inputs that wait on the host" in log
        assert ("step 1 ran out of memory" in log) == retried
        assert column(state, "grad_norm") == approx([s["grad_norm"] for s in roomy], rel=1e-5)


def test_a_job_waits_for_a_card_that_has_its_dtype(cluster, small):
    cluster.start_worker(device="standin:t4")
    names = {dtype: cluster.submit(**small, dtype=dtype) for dtype in ("fp8", "bf16", "fp16")}
    cluster.hone("wait", names["fp16"])
    obstacle = eventually(lambda: cluster.ask("status", names["bf16"])["obstacle"])
    assert obstacle == "dtype: bf16 needs an Ampere card or later, and cuda:1 is standin:t4"
    cluster.start_worker(device="standin:a100")
    assert cluster.ask("wait", names["bf16"])["attempt"] == 1
    assert "fp8 needs an Ada or Hopper card" in cluster.ask("status", names["fp8"])["obstacle"]
    cluster.start_worker(device="standin")
    assert cluster.ask("wait", names["fp8"])["attempt"] == 1


def test_a_t4_is_judged_by_what_the_job_needs_there(tmp_path, cluster, small):
    keys = small | job_for(tmp_path, "t5") | dict(lora_r=1, experiments="plain_lora")
    summary = json.loads(hone("check", "--json", **keys).stdout)
    assert summary["min_turing_bytes"] > summary["min_device_bytes"], "T5 takes fp32 there"
    cluster.start_worker(device="standin:t4", max_device_memory=summary["min_device_bytes"])
    name = cluster.submit(**keys)
    assert "it needs" in eventually(lambda: cluster.ask("status", name)["obstacle"])


def test_a_card_that_is_too_old_or_unknown_is_refused(tmp_path, small):
    keys = small | dict(output_dir=tmp_path / "out")
    assert "has compute capability 7.0, and Hone needs 7.5" in refusal(
        "run", **keys, device="standin:v100"
    )
    assert "none of standin:h100, standin:t4" in refusal("run", **keys, device="standin:h200")


# Plain LoRA adds its update to a product that is rounded to bf16 already, which swallows the first
# small ones. Wide LoRA rounds once, after the sum, and so follows fp32.
@pytest.mark.long
@pytest.mark.parametrize(("variant", "twins"), [("plain_lora", "bf16"), ("wide_lora", "fp32")])
def test_the_demos_model_trains_through_a_server_and_a_worker(fleet, variant, twins):
    orders = ROOT / "examples" / "orders"
    keys = dict(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        train_file=orders / "train.jsonl",
        lora_r=16,
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        max_steps=4,
        save_strategy="no",
    )
    _, waits = fleet.follows_the_cpu(
        "h100", "bf16", dict(experiments=variant), dict(dtype=twins), **keys
    )
    assert_only_the_delayed_read_waits(waits)
