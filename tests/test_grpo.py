"""GRPO is held to TRL, which replays the answers that Hone has written."""

import json
import sys

import pytest
import torch
import trl
from pytest import approx
from transformers import AutoTokenizer

from support import oracle, rewards
from support.methods import (
    assert_same_log,
    load_scorer,
    make_scorer,
    make_writer,
    prompts,
    train_in_trl,
)
from support.parity import train_warm, warm_cluster
from support.programs import ROOT, column, hone, json_lines, read_state, refusal, train, write_rows

SETTINGS = dict(
    max_steps=12,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=7,
    learning_rate=2e-3,
    warmup_steps=2,
    shuffle_dataset=False,
    eval_strategy="steps",
    eval_steps=6,
    eval_on_start=False,
    logging_steps=1,
)
ROWS, HELD_OUT = prompts(13), prompts(3, seed=1)
GRADERS = json.dumps(
    [dict(type="text_similarity", evaluation_metric="fuzzy_match", reference="ba {{item.word}} ca")]
)
# With these, about half of the answers end by themselves.
ENDS = dict(eos_token_id=[2, 0, 1, 3, 4, 5, 6])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_writer(tmp_path_factory.mktemp("writer"), **ENDS)


def keys_for(folder, model, rows=ROWS, held_out=HELD_OUT):
    files = dict(
        train_file=write_rows(folder / "train.jsonl", rows),
        validation_file=write_rows(folder / "validation.jsonl", held_out),
    )
    return SETTINGS | files | dict(method="grpo", model=model)


def reward_command(completions, word, **_):
    return [rewards.reward(*pair) for pair in zip(completions, word, strict=True)]


def compare(
    folder, model, adapter=None, rows=ROWS, held_out=HELD_OUT, scorer=None, ours=None, **keys
):
    record, cluster = folder / "answers.jsonl", warm_cluster()
    own = dict(
        reward_command=f"{sys.executable} -S {rewards.__file__} {record}",
        adapter_name_or_path=adapter,
        reward_model_name_or_path=scorer,
    )
    own = keys_for(folder, model, rows, held_out) | keys | own | (ours or {})
    job = cluster.hone("submit", "--follow", **own).stdout.strip()
    cluster.hone("download", job, output_dir=folder / "result")
    answers = iter(json_lines(record.read_text()))

    def replay(asked, trainer):
        replayed = [next(answers) for _ in asked]
        assert [answer["prompt"] for answer in replayed] == asked
        ids = [answer["completion_ids"] for answer in replayed]
        return dict(
            prompt_ids=trainer._tokenize_prompts(asked)[0], completion_ids=ids, logprobs=None
        )

    theirs = oracle.load(model, adapter)
    beside = dict(rollout_func=replay, reward_funcs=[reward_command])
    if scorer:
        beside["reward_funcs"].insert(0, load_scorer(scorer).eval())
    settings = SETTINGS | keys
    size = len(held_out) * settings.get("num_generations_eval", 4)
    state = train_in_trl(
        "grpo", theirs, model, rows, held_out, beside, per_device_eval_batch_size=size, **settings
    )
    assert next(answers, None) is None
    ours = read_state(folder / "result")
    # TRL counts the tokens that are written, and Hone those that are learnt from.
    recounts = {
        "num_iterations",
        "steps_per_generation",
        "mask_truncated_completions",
    } & keys.keys()
    assert_same_log(ours, state, but=["num_tokens"] if recounts else [], exact=["grad_norm"])
    result = oracle.load(model, folder / "result") if adapter else oracle.load(folder / "result")
    ids = torch.tensor([[1, 3, 20, 21, 2, 4, 30, 31, 2]])
    torch.testing.assert_close(
        result.eval()(ids).logits, theirs.eval()(ids).logits, rtol=0, atol=1e-3
    )
    return ours


@pytest.fixture(autouse=True)
def trl_keeps_the_order(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda batch: batch)
    sampler = trl.trainer.grpo_trainer.RepeatSampler
    monkeypatch.setattr(
        trl.trainer.grpo_trainer,
        "RepeatSampler",
        lambda **keys: sampler(**keys | dict(shuffle=False)),
    )


@pytest.mark.parametrize(
    "keys",
    [
        {},
        dict(loss_type="grpo", beta=0.3, temperature=0.7, scale_rewards="batch"),
        dict(loss_type="dr_grpo", scale_rewards="none", beta=0.3, use_bias_correction_kl=False),
        dict(loss_type="bnpo", mask_truncated_completions=True, num_generations_eval=2),
        dict(num_iterations=3, epsilon=0.03, epsilon_high=0.05, delta=1.1, beta=0.1),
        dict(steps_per_generation=2, importance_sampling_level="sequence", epsilon=0.003),
        dict(loss_type="cispo", num_iterations=2, epsilon_high=1.02),
    ],
    ids=str,
)
def test_grpo_follows_trl(tmp_path, model, keys):
    state = compare(tmp_path, model, **keys)
    assert (
        0.2 < sum(column(state, "completions/clipped_ratio")) / len(column(state, "reward")) < 0.9
    )
    if "epsilon" in keys or "epsilon_high" in keys:
        assert max(column(state, "clip_ratio/region_mean") + column(state, "cispo_clip_ratio")) > 0


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_the_reference_of_an_adapter_that_is_continued_includes_it(tmp_path, family):
    model = make_writer(tmp_path / "model", family, template=None, **ENDS)
    settings = dict(init_lora_weights=False, target_modules=["q_proj", "o_proj"])
    adapter = oracle.make_adapter(tmp_path / "adapter", model, **settings)
    rows, held_out = prompts(13, chats=False), prompts(3, 1, chats=False)
    compare(tmp_path, model, adapter, rows, held_out, beta=0.2, temperature=1.3)


def test_a_reward_model_scores_as_in_trl(tmp_path, model):
    state = compare(
        tmp_path, model, scorer=make_scorer(tmp_path / "judge", "qwen3"), reward_weights=[2, 0.5]
    )
    assert min(column(state, "rewards/judge/std")) > 0


def test_a_reward_model_without_a_template_reads_plain_text(tmp_path, model):
    judge = make_scorer(tmp_path / "judge", "bert", template=None)
    rows = [{"prompt": "ba be "}] * 2
    keys = keys_for(tmp_path, model, rows, rows) | dict(
        reward_model_name_or_path=judge, max_steps=1
    )
    job = warm_cluster().submit(**keys)
    warm_cluster().hone("wait", job)
    [step] = warm_cluster().events(job, "metrics")
    for sample in step["samples"]:
        ids = AutoTokenizer.from_pretrained(judge)(
            "ba be " + sample["completion"], return_tensors="pt"
        ).input_ids
        assert sample["reward"] == approx(load_scorer(judge).eval()(ids).logits.item(), abs=1e-5)
    assert "the prompts must be texts" in refusal(
        "run", output_dir=tmp_path / "out", **keys | keys_for(tmp_path, model)
    )


def test_a_new_adapter_turned_off_is_the_reference(tmp_path, model):
    keys = keys_for(tmp_path, model) | dict(graders=GRADERS, beta=0.5, lora_r=4, load_in_4bit=True)
    kl = column(train_warm(tmp_path / "out", **keys), "kl")
    assert kl[0] == 0 and kl[-1] > 1e-5


def test_ranks_and_passes_change_only_the_rounding(tmp_path, model):
    command = f"{sys.executable} -S {rewards.__file__} {tmp_path / 'record'}"
    judge = make_scorer(tmp_path / "judge", "llama")
    keys = keys_for(tmp_path, model) | dict(
        reward_command=command, reward_model_name_or_path=judge, beta=0.1, num_iterations=2
    )
    whole = train(tmp_path / "whole", share_prefixes=False, **keys)
    pieces = dict(
        per_device_train_batch_size=4, max_tokens_per_pass=30, gradient_checkpointing=True
    )
    split = train(tmp_path / "split", num_processes=2, zero_stage=3, **keys | pieces)
    assert_same_log(split, whole, exact=["grad_norm"])


@pytest.mark.parametrize(
    "keys", [dict(lora_r=4), dict(num_iterations=2, steps_per_generation=2)], ids=str
)
def test_a_resume_ends_with_the_same_bytes(tmp_path, model, keys):
    keys = (
        keys_for(tmp_path, model)
        | keys
        | dict(
            graders=GRADERS,
            beta=0.1,
            dtype="bf16",
            save_steps=5,
            logging_steps=2,
            shuffle_dataset=None,
        )
    )
    cluster = warm_cluster()
    job = cluster.submit(**keys)
    cluster.hone("wait", job)
    cluster.hone("download", job, output_dir=tmp_path / "whole")
    cluster.hone("download", job, step=5, output_dir=tmp_path / "fifth")
    checkpoint = tmp_path / "fifth" / "checkpoint-5"
    assert (checkpoint / "rollouts.tokens").exists() == ("num_iterations" in keys)
    resumed = train_warm(tmp_path / "resumed", resume_from_checkpoint=checkpoint, **keys)
    for name in ("loss", "eval_reward", "reward", "kl"):
        assert column(resumed, name) == column(read_state(tmp_path / "whole"), name)
    [file] = (tmp_path / "resumed").glob("*model.safetensors")
    assert file.read_bytes() == (tmp_path / "whole" / file.name).read_bytes()
    if "num_iterations" in keys:
        assert "use of a reference" in refusal(
            "check", resume_from_checkpoint=checkpoint, **keys | dict(beta=0)
        )


def test_the_log_and_the_report_show_answers_and_warn_of_equal_rewards(tmp_path, model):
    rows = [{"prompt": "ba <b>be</b> ca"}] * 4
    never = json.dumps(dict(type="regex", pattern="never", name="<i>never</i>"))
    cluster = warm_cluster()
    job = cluster.submit(
        **keys_for(tmp_path, model, rows, rows) | dict(graders=never, load_best_model_at_end=True)
    )
    log = cluster.hone("wait", job).stderr
    assert log.count("all answers to a prompt have had the same reward") == 1
    assert "for 5 batches in a row" in log and "shared prefixes saved" in log
    steps = cluster.events(job, "metrics")
    assert [len(step["samples"]) for step in steps] == 12 * [2]
    assert {step["metrics"]["frac_reward_zero_std"] for step in steps} == {1}
    answer = max((sample["completion"] for sample in steps[0]["samples"]), key=len)
    assert f"answer (reward 0): {answer}" in log
    cluster.hone("report", job, output=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert answer in page and "completions/mean_length" in page and "<i>" not in page


def test_the_check_shows_prompts_and_counts_the_frozen_models(tmp_path, model):
    keys = keys_for(tmp_path, model) | dict(graders=GRADERS)
    first = AutoTokenizer.from_pretrained(model).apply_chat_template(
        ROWS[0]["prompt"], add_generation_prompt=True
    )
    printed = hone("check", show=1, dump=tmp_path / "dump.jsonl", **keys).stdout
    assert json_lines((tmp_path / "dump.jsonl").read_text())[0] == {"input_ids": first["input_ids"]}
    assert ROWS[0]["prompt"][0]["content"] in printed

    def least_bytes(**more):
        return json.loads(hone("check", "--json", **keys | more).stdout)["min_cpu_bytes"]

    weights = 4 * sum(parameter.numel() for parameter in oracle.load(model).parameters())
    assert least_bytes(beta=0.1) - least_bytes() >= weights
    assert least_bytes(beta=0.1, lora_r=4) == least_bytes(lora_r=4)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (dict(graders=None), "method: grpo needs a reward"),
        (dict(num_generations=3), "must divide the 8 answers"),
        (dict(per_device_train_batch_size=64), "takes 16 prompts, and there are only 13"),
        (dict(reward_weights=[1, 2]), "reward_weights has 2 values, and the job has 1 reward"),
        (dict(steps_per_generation=1, gradient_accumulation_steps=2), "must be a multiple of"),
        (dict(loss_type="sapo"), "sapo"),
        (dict(max_length=8), "leave no room for an answer"),
        (dict(reward_funcs="accuracy"), "reward_funcs are functions for the Python client"),
        (dict(reward_model_name_or_path="MODEL"), "it must give one score"),
        (dict(method="sft"), "graders"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_by_name(tmp_path, model, keys, cause):
    keys = {key: model if value == "MODEL" else value for key, value in keys.items()}
    assert cause in refusal("check", **keys_for(tmp_path, model) | dict(graders=GRADERS) | keys)


@pytest.mark.long
def test_a_real_model_goes_from_a_low_reward_to_a_high_one(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    hone("run", "examples/rewards/grpo.yaml", output_dir=tmp_path)
    exact = column(read_state(tmp_path), "eval_rewards/exact/mean")
    assert exact[0] == approx(0, abs=0.1) and exact[-1] > 0.8
