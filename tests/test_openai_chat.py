"""Chat completions, through the unchanged `openai` package."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from peft import PeftModel
from pytest import approx, raises
from transformers import AutoTokenizer

from support import oracle
from support.models import SMOLLM
from support.programs import ROOT, Cluster, children, eventually, generate, write_rows
from support.web import make_chatter, openai_client, said

WEATHER = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]
CALLS = [
    {"type": "function", "function": {"name": "sky", "arguments": {"in": city}}}
    for city in ("Oslo", "Rome")
]
CALLING = [*said("Sky?"), {"role": "assistant", "content": "", "tool_calls": CALLS}]
LESSONS = [
    {"messages": said("Greet", "Héllo, 世界 🙂 END of it")},
    {"messages": said("Think", "<think>Hm.</think>Yes.")},
    {
        "messages": [*CALLING, {"role": "tool", "content": "4"}, *said("", "Cold.")[1:]],
        "tools": WEATHER,
    },
]
GREEDY = dict(temperature=0, max_completion_tokens=12)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_chatter(tmp_path_factory.mktemp("models") / "base")


@pytest.fixture(scope="module")
def endless(base):
    """It never writes its end token."""
    folder = make_chatter(base.parent / "endless", max_position_embeddings=1 << 20)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [0]}))
    return str(folder)


@pytest.fixture(scope="module")
def service(tmp_path_factory, base):
    """Job 1 knows the lessons by heart, and the others are adapters."""
    cluster = Cluster(tmp_path_factory.mktemp("chat"))
    cluster.start_worker(model_root=base.parent)
    keys = dict(model=base, train_file=write_rows(cluster.folder / "rows.jsonl", LESSONS))
    keys |= dict(learning_rate=1e-2, logging_steps=100)
    cluster.submit(**keys, max_steps=300)
    for adapter in (
        dict(),
        dict(lora_target_modules="v_proj", chat_template_kwargs={"loud": True}),
        dict(use_dora=True),
        dict(load_in_4bit=True),
    ):
        cluster.submit(**keys, **adapter, lora_r=4, max_steps=10)
    cluster.hone("wait", 1, 2, 3, 4, 5)
    yield cluster
    cluster.close()


@pytest.fixture
def create(service):
    return openai_client(service).chat.completions.create


def chat_jobs(cluster):
    return [
        job for job in cluster.ask("jobs") if job["kind"] == "CHAT" and job["state"] == "RUNNING"
    ]


def streamed(service, **asked):
    """What the package's own helper makes of the chunks."""
    options = dict(stream_options={"include_usage": True})
    with openai_client(service).chat.completions.stream(**asked, **options) as stream:
        return stream.until_done().current_completion_snapshot


def test_answers_and_log_probabilities_are_those_of_transformers(service, create, base, tmp_path):
    service.hone("download", 2, output_dir=tmp_path)
    model = PeftModel.from_pretrained(oracle.load(base), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(base)
    messages = [{"role": "system", "content": "Be brief."}, *said("Héllo")]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    wanted = model.generate(
        **prompt,
        max_new_tokens=12,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    length = prompt["input_ids"].shape[1]
    best = torch.cat(wanted.logits).log_softmax(-1).topk(3).values.tolist()

    asked = dict(model="job:2", messages=messages, logprobs=True, top_logprobs=3, **GREEDY)
    for answer in (create(**asked), streamed(service, **asked)):
        (choice,) = answer.choices
        assert choice.message.content == tokenizer.decode(wanted.sequences[0, length:])
        assert choice.finish_reason == "length"
        assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (length, length + 12)
        for token, likeliest in zip(choice.logprobs.content, best, strict=True):
            found = [token.logprob, *(other.logprob for other in token.top_logprobs)]
            assert found == approx([likeliest[0], *likeliest], abs=1e-4)
            assert token.bytes == (None if "�" in token.token else list(token.token.encode()))


@pytest.mark.parametrize(
    ("stop", "content"),
    [(None, "Héllo, 世界 🙂 END of it"), ("END", "Héllo, 世界 🙂 "), (["END!", "界"], "Héllo, 世")],
)
def test_a_stream_holds_back_parts_of_characters_and_of_stop_strings(
    service, create, stop, content
):
    asked = dict(model="job:1", messages=said("Greet"), temperature=0, stop=stop)
    pieces = [chunk.choices[0].delta.content or "" for chunk in create(**asked, stream=True)]
    assert "".join(pieces) == content and len(pieces) > 8
    (choice,) = create(**asked).choices
    assert (choice.message.content, choice.finish_reason) == (content, "stop")


def test_tools_and_reasoning(service, create):
    asked = dict(model="job:1", temperature=0, tools=WEATHER)
    for answer in (
        streamed(service, **asked, messages=said("Sky?")),
        create(**asked, messages=said("Sky?")),
    ):
        (choice,) = answer.choices
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        made = [
            (call.function.name, json.loads(call.function.arguments))
            for call in choice.message.tool_calls
        ]
        assert made == [("sky", {"in": "Oslo"}), ("sky", {"in": "Rome"})]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "4"}
    later = create(**asked, messages=[*said("Sky?"), choice.message, result])
    assert later.choices[0].message.content == "Cold."
    one = create(**asked, messages=said("Sky?"), parallel_tool_calls=False)
    assert len(one.choices[0].message.tool_calls) == 1
    none = create(**asked, messages=said("Sky?"), tool_choice="none", max_tokens=40)
    assert none.choices[0].message.tool_calls is None

    parts = [{"role": "user", "content": [{"type": "text", "text": "Think"}]}]
    message = create(model="job:1", temperature=0, messages=parts).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


def test_seeds_and_several_answers(service, create):
    asked = dict(model="job:2", messages=said("Hi"), n=3, max_tokens=10)

    def texts(answer):
        return [choice.message.content for choice in answer.choices]

    first = create(**asked, seed=5)
    assert len(set(texts(first))) == 3 and first.usage.completion_tokens > 10
    assert texts(streamed(service, **asked, seed=5)) == texts(first)
    assert texts(create(**asked, seed=-5)) != texts(first) != texts(create(**asked))
    assert len(set(texts(create(**asked, top_p=0)))) == 1


def test_adapters_of_one_base_share_a_job_and_answer_as_they_do_alone(service, create):
    def answer(model):
        return create(model=model, messages=said("Hi"), **GREEDY).choices[0].message.content

    answer("base:2")
    (holder,) = chat_jobs(service)
    with ThreadPoolExecutor(9) as pool:
        together = list(pool.map(answer, ["job:2", "job:3", "base:3"] * 3))
    assert [job["id"] for job in chat_jobs(service)] == [holder["id"]]
    assert together == together[:3] * 3 and len(set(together)) == 3

    rest = dict(prompt="Hi", max_new_tokens=12, env=service.environment())
    for number in (2, 3, 4, 5):
        alone = generate(model=f"job:{number}", **rest)[0]["text"]
        assert answer(f"job:{number}") == alone


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("frequency_penalty", 0.5),
        ("logit_bias", {"5": 1}),
        ("response_format", {"type": "json_object"}),
        ("tool_choice", "required"),
        ("store", True),
        ("web_search_options", {}),
        ("top_logprobs", 2),
        ("temperature", 3),
        ("n", 0),
        ("stop", [""]),
        ("stream_options", {"include_usage": True}),
        ("messages", []),
        ("messages", said("Hi", "Hello")),
        ("messages", [{"role": "wizard", "content": "Hi"}]),
        ("messages", [{"role": "user", "content": [{"type": "input_audio"}]}]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(create, name, value):
    with raises(openai.BadRequestError) as caught:
        create(**{"model": "job:1", "messages": said("Hi"), name: value})
    assert caught.value.param == name


def test_harmless_values_and_errors_with_codes(create, base):
    usual = dict(frequency_penalty=0.0, store=False, response_format={"type": "text"}, user="u")
    developer = [{"role": "developer", "content": "Be brief."}, *said("Hi")]
    assert create(model="job:1", messages=developer, **usual, **GREEDY).choices
    for stream in (False, True):
        with raises(openai.BadRequestError) as caught:
            create(model="job:1", messages=said("x" * 600), stream=stream)
        assert caught.value.code == "context_length_exceeded"
    for model in ("job:99999", "ft:a:b:c:99999", "ft:a", str(base.parent / "absent")):
        with raises(openai.NotFoundError) as caught:
            create(model=model, messages=said("Hi"))
        assert caught.value.code == "model_not_found"


def test_the_stand_in_for_a_gpu_answers_as_a_cpu_does(cluster, base):
    rows = write_rows(cluster.folder / "rows.jsonl", LESSONS)
    cluster.start_worker(model_root=base.parent)
    cluster.start_worker(model_root=base.parent, device="standin")
    keys = dict(model=base, train_file=rows, lora_r=4, learning_rate=1e-2, max_steps=10)
    cluster.hone("wait", cluster.submit(**keys, backend="cpu"))

    def chances(backend):
        keys = {"hone": {"backend": backend, "dtype": "fp32"}}
        answer = openai_client(cluster).chat.completions.create(
            model="job:1", messages=said("Hi"), logprobs=True, **GREEDY, extra_body=keys
        )
        return [token.logprob for token in answer.choices[0].logprobs.content]

    assert chances("cuda") == approx(chances("cpu"), abs=1e-4)


def processor_time(worker):
    (trainer,) = children(worker)
    return sum(map(int, Path(f"/proc/{trainer}/stat").read_text().split()[13:15]))


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_stops_the_generation_and_an_idle_model_leaves(start_cluster, endless, stream):
    cluster = start_cluster(chat_idle_seconds=3)
    worker = cluster.start_worker(model_root=Path(endless).parent)
    create = openai_client(cluster).chat.completions.create
    create(model=endless, messages=said("Hi"), max_tokens=1)
    if stream:
        with create(model=endless, messages=said("Hi"), stream=True) as chunks:
            next(chunks)
    else:
        with raises(openai.APITimeoutError):
            create(model=endless, messages=said("Hi"), timeout=0.5)

    def stands_still():
        before = processor_time(worker)
        return all(chat_jobs(cluster) for _ in range(8)) and processor_time(worker) == before

    eventually(stands_still, 10)
    eventually(lambda: not cluster.ask("jobs"))
    assert create(model=endless, messages=said("Hi"), max_tokens=1).choices


def test_chats_and_training_share_a_device_by_priority(start_cluster, endless, job):
    cluster = start_cluster(chat_wait_seconds=2, http_timeout_seconds=1)
    create = openai_client(cluster).chat.completions.create
    asked = dict(model=endless, messages=said("Hi"))
    with raises(openai.InternalServerError, match="no worker is connected") as caught:
        create(**asked)
    assert caught.value.status_code == 503
    cluster.start_worker(model_root=Path(endless).parent)

    with create(**asked, stream=True) as chunks:
        next(chunks)
        training = cluster.submit(**job | dict(max_steps=10**6, logging_steps=1000))
        cluster.wait_for(training, state="QUEUED")
        for _ in range(2000):
            next(chunks)
        assert cluster.ask("status", training)["state"] == "QUEUED"
    cluster.wait_for_step(training, 1)
    with raises(openai.InternalServerError, match="max_priority"):
        create(**asked)

    with create(**asked, stream=True, extra_body={"hone": {"priority": 1}}) as chunks:
        next(chunks)
        assert cluster.ask("status", training)["last_interruption"]["cause"] == "PREEMPTED"
        urgent = cluster.submit(**job, priority=2)
        with raises(openai.APIError, match="made room for a higher priority"):
            list(chunks)
    cluster.hone("wait", urgent)


def test_steady_chats_let_a_job_of_their_priority_have_its_turn(cluster, endless, job):
    cluster.start_worker(model_root=Path(endless).parent)
    create = openai_client(cluster).chat.completions.create
    asked = dict(model=endless, messages=said("Hi"), max_tokens=4)
    create(**asked)
    training = openai_client(cluster).fine_tuning.jobs.retrieve
    name = "ftjob-" + cluster.submit(**job)
    eventually(lambda: create(**asked).choices and training(name).status == "succeeded", 30)


def test_chats_go_on_after_a_crash_of_the_trainer_or_the_server(start_cluster, endless):
    cluster = start_cluster(stop_seconds=1)
    worker = cluster.start_worker(model_root=Path(endless).parent)
    create = openai_client(cluster).chat.completions.create
    asked = dict(model=endless, messages=said("Hi"), temperature=0)
    wanted = create(**asked, max_tokens=8).choices
    with create(**asked, stream=True) as chunks:
        next(chunks)
        os.kill(*children(worker), signal.SIGKILL)
        with raises(openai.APIError, match="broke off"):
            list(chunks)
    assert create(**asked, max_tokens=8).choices == wanted

    holders = chat_jobs(cluster)
    with create(**asked, stream=True) as chunks:
        next(chunks)
        cluster.server.terminate()
        assert cluster.server.wait(10) == 0
    cluster.start_server()
    assert create(**asked, max_tokens=8).choices == wanted and chat_jobs(cluster) == holders


def test_a_real_model_is_tuned_and_chats(cluster):
    cluster.start_worker(share_hub_login=True)
    client = openai_client(cluster)
    file = client.files.create(
        file=ROOT / "examples" / "orders" / "train.jsonl", purpose="fine-tune"
    )
    job = client.fine_tuning.jobs.create(
        model=SMOLLM,
        training_file=file.id,
        hyperparameters={"batch_size": 1, "learning_rate_multiplier": 10},
        extra_body={"hone": {"max_steps": 20}},
    )
    cluster.hone("wait", job.hone["id"])
    tuned = client.fine_tuning.jobs.retrieve(job.id).fine_tuned_model
    answer = client.chat.completions.create(
        model=tuned, messages=said("One tea, please."), **GREEDY
    )
    assert answer.choices[0].message.content.startswith("TICKET")
