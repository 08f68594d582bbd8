"""A user's own rewards run on the user's machine, which may fail or go away."""

import asyncio
import functools
import subprocess
import sys
import time

import pytest
from google.protobuf.empty_pb2 import Empty
from pytest import approx

import hone as client
from hone.v1 import job_service_pb2 as api
from hone.v1.job_pb2 import Scores
from support import rewards
from support.methods import make_writer, prompts
from support.programs import (
    BIN,
    column,
    eventually,
    hone,
    interruptions,
    outcome_of,
    read_state,
    refusal,
    write_rows,
)

TWO_LINES = "2 lines for 4 answers; the first without a score is to {}"
FAULTS = {
    "crash": f"reward_command exited with status 3, after {TWO_LINES}",
    "few": f"reward_command printed {TWO_LINES}",
    "nan": "reward_command printed 'nan' for an answer to {}, and that is not a finite number",
    "hang": f"took more than 3 s (reward_timeout_seconds), after {TWO_LINES}",
}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return dict(
        method="grpo",
        model=make_writer(folder / "model"),
        train_file=write_rows(folder / "train.jsonl", prompts(20)),
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=5,
        learning_rate=2e-3,
        max_steps=6,
        shuffle_dataset=False,
        logging_steps=1,
    )


def command(folder, *fault):
    if fault:
        (folder / fault[0]).touch()
    (folder / "record").unlink(missing_ok=True)
    return " ".join(map(str, [sys.executable, "-S", rewards.__file__, folder / "record", *fault]))


def by_words(completions, word, **_):
    return [rewards.reward(*pair) for pair in zip(completions, word, strict=True)]


def connect(cluster, user="admin"):
    return client.Client(cluster.address, credentials=cluster.credentials(user))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_command_that_fails_names_the_row_in_both_clients(tmp_path, service, keys, fault):
    keys = keys | dict(reward_timeout_seconds=3)
    cause = FAULTS[fault].format("train.jsonl, line 2")
    assert cause in service.refusal(
        "submit", "--follow", reward_command=command(tmp_path, fault, 1), **keys
    )
    job = next(connect(service).jobs())
    with pytest.raises(client.Error) as failure:
        job.score(reward_command=command(tmp_path, fault, 1))
    assert cause in str(failure.value)
    assert sum(cause in event.message.text for event in job.history()) == 2
    assert job.cancel().info.step == 0


def test_a_job_saves_frees_its_device_and_goes_on_with_the_same_bytes(tmp_path, cluster, keys, job):
    held_out = dict(
        validation_file=write_rows(tmp_path / "held_out.jsonl", prompts(2, 1)),
        eval_strategy="steps",
        eval_steps=3,
    )
    keys = (
        keys
        | held_out
        | dict(
            test_file=held_out["validation_file"],
            do_predict=True,
            eval_on_start=False,
            save_strategy="no",
        )
    )
    cluster.start_worker()
    undisturbed = cluster.hone(
        "submit", "--follow", reward_command=command(tmp_path), **keys
    ).stdout.strip()

    # No client runs what a server tells it of.
    name = cluster.submit(reward_command=f"touch {tmp_path}/ran", **keys)
    assert "it needs a scorer" in cluster.wait_for(name, state="QUEUED")["waiting_reason"]
    # Within a step, in the evaluation after the third, and in that of the test rows.
    for batch, step in ((3, 2), (2, 3), (6, 6)):
        assert "status 3" in cluster.refusal(
            "score", name, reward_command=command(tmp_path, "crash", batch)
        )
        status = cluster.wait_for(name, state="QUEUED")
        assert (
            status["step"] == step
            and status["crashes"] == 0
            and "it needs a scorer" in status["obstacle"]
        )
    cluster.hone("wait", cluster.submit(**job))
    cluster.hone("score", name, reward_command=command(tmp_path))
    assert interruptions(cluster, name) == 3 * ["NO_SCORER"] and not (tmp_path / "ran").exists()
    assert outcome_of(cluster, name) == outcome_of(cluster, undisturbed)


def test_the_server_the_worker_and_the_scorer_may_all_be_killed(tmp_path, start_cluster, keys):
    cluster = start_cluster(lease_seconds=3)
    keys = keys | dict(
        max_steps=40, save_steps=3, num_iterations=2, reward_command=command(tmp_path)
    )
    worker = cluster.start_worker()
    undisturbed, name = (
        cluster.hone("submit", "--follow", **keys).stdout.strip(),
        cluster.submit(**keys),
    )

    def start_scorer():
        slow = f"--reward_command=sleep 0.2; {keys['reward_command']}"
        cluster.processes.append(
            subprocess.Popen(
                [BIN / "hone", "score", name, slow, f"--server={cluster.address}"],
                stderr=subprocess.DEVNULL,
            )
        )
        cluster.processes[-1].log = cluster.server.log
        return cluster.processes[-1]

    scorer = start_scorer()
    cluster.wait_for_step(name, 4)
    cluster.kill_server()
    cluster.start_server()
    cluster.wait_for_step(name, 10)
    worker.kill()
    cluster.start_worker()
    cluster.wait_for(name, attempt=2)
    cluster.wait_for_step(name, 18)
    scorer.kill()
    cluster.wait_for(name, state="QUEUED")
    displaced = start_scorer()
    cluster.wait_for_step(name, 26)
    cluster.hone("score", name, reward_command=keys["reward_command"])
    assert displaced.wait() == 1
    assert interruptions(cluster, name) == ["WORKER_LOST", "NO_SCORER"]
    assert outcome_of(cluster, name) == outcome_of(cluster, undisturbed)


def test_a_pause_does_not_wait_for_a_scorer_that_hangs(tmp_path, service, keys):
    name = service.submit(reward_command="unused", **keys)
    words = [BIN / "hone", "score", name, f"--reward_command={command(tmp_path, 'hang', 3)}"]
    with subprocess.Popen(words, env=service.environment(), stderr=subprocess.DEVNULL) as scorer:
        eventually(
            lambda: (
                (tmp_path / "record").exists()
                and (tmp_path / "record").read_text().count("\n") == 12
            )
        )
        service.wait_for_step(name, 2)
        service.hone("pause", name)
        scorer.terminate()
    assert [checkpoint["step"] for checkpoint in service.ask("checkpoints", name)] == [2]
    eventually(
        lambda: subprocess.run(["pgrep", "-f", str(tmp_path)], capture_output=True).returncode == 1
    )


def test_a_run_keeps_its_steps_when_its_command_fails(tmp_path, keys):
    keys = keys | dict(output_dir=tmp_path / "out", reward_command=command(tmp_path, "crash", 4))
    message = refusal("run", **keys)
    assert (
        "train.jsonl, line 8" in message
        and "add --resume_from_checkpoint to go on from step 3" in message
    )
    (tmp_path / "crash").unlink()
    hone("run", "--resume_from_checkpoint", **keys)
    assert len(column(read_state(tmp_path / "out"), "reward")) == 6
    assert str(tmp_path) not in (tmp_path / "out" / "README.md").read_text()


def test_functions_have_trls_signature_and_may_abstain(service, keys):
    calls = []

    async def length(prompts, completions, completion_ids, trainer_state, scale, **columns):
        await asyncio.sleep(0)
        calls.append((trainer_state.global_step, prompts, completions, columns))
        return [None if index % 2 else scale * len(ids) for index, ids in enumerate(completion_ids)]

    functions = [
        by_words,
        functools.partial(length, scale=2),
        lambda prompts, **_: [None] * len(prompts),
    ]
    grader = dict(type="regex", pattern="", name="one")
    job = connect(service).submit(
        reward_funcs=functions, graders=[grader], reward_weights=[3, 1, 0.5, 9], **keys
    )
    steps = [event.metrics.metrics for event in job.events() if event.HasField("metrics")]
    assert [call[0] for call in calls] == list(range(6)) and job.state == "SUCCEEDED"
    _, asked, completions, columns = calls[0]
    assert asked == [row["prompt"] for row in prompts(2) for _ in range(2)]
    assert (
        columns == {"word": ["ba", "ba", "be", "be"]} and completions[0][0]["role"] == "assistant"
    )
    for step in steps:
        assert step["reward"] == approx(
            3 + step["rewards/by_words/mean"] + step["rewards/length/mean"] / 4
        )
        assert "rewards/<lambda>/mean" not in step


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (
            lambda **_: 1 / 0,
            "by zero') on the answers to train.jsonl, line 1; train.jsonl, line 2",
        ),
        (
            lambda **_: [1, 2],
            "gave 2 rewards for 4 answers; the first without a score is to train.jsonl, line 2",
        ),
        (lambda **_: [1, float("nan"), 1, 1], "gave nan for an answer to train.jsonl, line 1"),
        (
            lambda **_: time.sleep(5) or 4 * [1],
            "took more than 1 s (reward_timeout_seconds) for the answers to train.jsonl, line 1",
        ),
    ],
    ids=["raises", "few", "nan", "hangs"],
)
def test_a_function_that_fails_names_the_row(service, keys, function, cause):
    job = connect(service).submit(reward_funcs=function, reward_timeout_seconds=1, **keys)
    with pytest.raises(client.Error) as failure:
        job.wait()
    assert cause in str(failure.value)
    assert any(cause in event.message.text for event in job.history())
    assert connect(service).job(job.id).score(by_words).state == "SUCCEEDED"


def test_only_a_jobs_owner_scores_it_and_only_with_numbers_that_fit(tmp_path, service, keys):
    job = connect(service, service.add_user("ana")).submit(
        reward_funcs=[by_words, by_words], **keys
    )
    assert "there is no job" in service.refusal(
        "score", job.id, reward_command="true", user=service.add_user("bo")
    )
    assert "use Job.score in Python" in service.refusal("score", job.id, reward_command="true")
    with pytest.raises(client.Error, match="takes 2 rewards from a scorer, and 1 are given"):
        job.score(by_words)
    link = job._connection
    stream = link.receive(
        "JobService/WatchRollouts",
        api.WatchRolloutsRequest(name=job.info.name),
        api.WatchRolloutsResponse,
    )
    rollouts = next(news.rollouts for news in stream if news.HasField("rollouts"))
    good = Scores.Column(values=[0, 1, 2, 3])
    for columns, cause in [
        ([good], "takes 2 rewards for each answer"),
        ([good, Scores.Column(values=[1])], "1 score for 4 answers"),
        ([good, Scores.Column(values=[0, 0, float("inf"), 0])], "line 2 is inf"),
        ([good, Scores.Column(values=good.values, abstentions=[4])], "no answer 4"),
    ]:
        request = api.SubmitScoresRequest(
            name=job.info.name, scores=Scores(rollouts_id=rollouts.id, columns=columns)
        )
        with pytest.raises(client.Error, match=cause):
            link.call("JobService/SubmitScores", request, Empty)
    events = job.score([by_words, by_words]).history()
    assert any("rewards/by_words_2/mean" in event.metrics.metrics for event in events)


def test_a_save_for_the_scorer_keeps_a_scheduled_checkpoint(tmp_path, service, keys):
    keys = keys | dict(
        validation_file=write_rows(tmp_path / "held_out.jsonl", prompts(2)),
        save_only_model=True,
        max_steps=2,
    )
    name = service.hone(
        "submit", "--follow", reward_command=command(tmp_path), **keys
    ).stdout.strip()
    assert [checkpoint["step"] for checkpoint in service.ask("checkpoints", name)] == [2]


def test_a_row_that_is_too_large_to_send_is_refused(tmp_path, keys):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "ba", "notes": "x" * (5 << 20)}])
    assert "line 1: a row for a scorer may have 4" in refusal(
        "check", reward_command="true", **keys | dict(train_file=file)
    )
