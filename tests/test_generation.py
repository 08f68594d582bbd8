import json

import torch
from pytest import approx
from transformers import AutoTokenizer

from support import oracle
from support.families import LONGROPE, each_family
from support.methods import make_writer
from support.models import SMOLLM, counting_rows, make_model, pretrained
from support.programs import ROOT, column, generate, hone, json_lines, train, write_rows


def continuation(model, ids, count):
    output = model.eval().generate(
        input_ids=torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids)),
        max_new_tokens=count,
        do_sample=False,
    )
    return output[0, len(ids) :].tolist()


@each_family(
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "phi3",
    "olmo2",
    "gpt2",
    "gemma2",
    "gemma4",
    "gpt_oss",
    "ministral3",
    "qwen3_5_moe_text",
)
def test_greedy_answers_are_transformers(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    prompts = [{"input_ids": row["input_ids"][:-1]} for row in counting_rows(18)]
    answers = generate(
        model=model,
        messages=write_rows(tmp_path / "prompts.jsonl", prompts),
        max_new_tokens=12,
        backend="cpu",
    )
    reference = oracle.load(model)
    wanted = [continuation(reference, prompt["input_ids"], 12) for prompt in prompts]
    assert [answer["token_ids"] for answer in answers] == wanted
    assert [answer["stopped"] for answer in answers] == [tokens[-1] == 2 for tokens in wanted]


def test_an_answer_that_grows_past_longropes_threshold_reads_its_past_anew(tmp_path):
    model = make_model(tmp_path / "model", "phi3", eos_token_id=None, **LONGROPE)
    prompts = [{"input_ids": list(range(5, 5 + length))} for length in (3, 9, 12, 13, 20)]
    file = write_rows(tmp_path / "prompts.jsonl", prompts)
    answers = generate(model=model, messages=file, max_new_tokens=12, backend="cpu")
    reference = oracle.load(model)
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = list(prompt["input_ids"])
        for _ in range(12):
            ids.append(
                oracle.logits(reference, [{"input_ids": ids, "labels": ids}])[-1].argmax().item()
            )
        assert answer["token_ids"] == ids[-12:]


def test_sampling_depends_on_the_seed_alone(tmp_path, job):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6]}] * 3)

    def sample(**keys):
        answers = generate(
            model=job["model"], messages=prompts, max_new_tokens=10, backend="cpu", **keys
        )
        return [tuple(answer["token_ids"]) for answer in answers]

    first = sample(temperature=1, seed=1)
    assert len(set(first)) == 3
    assert sample(temperature=1, seed=1, max_tokens_per_pass=1) == first
    assert sample(temperature=1, seed=2) != first
    assert sample(temperature=1, top_k=1) == sample()


def test_several_answers_with_their_log_probabilities(tmp_path, job):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6]}, {"input_ids": [7]}])
    keys = dict(model=job["model"], messages=prompts, max_new_tokens=6, temperature=1.5, logprobs=3)
    answers = generate(n=3, min_p=0.5, **keys)
    assert [(answer["row"], answer["index"]) for answer in answers] == [
        (row, index) for row in (0, 1) for index in range(3)
    ]
    assert len({tuple(answer["token_ids"]) for answer in answers}) == 6
    reference = oracle.load(job["model"]).eval()
    for answer in answers:
        prompt = [[5, 6], [7]][answer["row"]]
        logits = reference(torch.tensor([prompt + answer["token_ids"][:-1]])).logits[
            0, len(prompt) - 1 :
        ]
        for found, wanted in zip(answer["logprobs"], logits.detach().log_softmax(1), strict=True):
            assert found["logprob"] == approx(wanted[found["token_id"]].item(), abs=1e-5)
            assert [top["token_id"] for top in found["top_logprobs"]] == wanted.topk(
                3
            ).indices.tolist()
            assert ((found["logprob"] - wanted.max()) / 1.5).exp() >= 0.5


def test_a_stop_string_and_a_penalty_act_as_in_transformers(tmp_path):
    model = make_writer(tmp_path / "model", template=None, eos_token_id=None)
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer("ba be bi", return_tensors="pt").input_ids
    options = dict(max_new_tokens=12, repetition_penalty=1.5)
    wanted = oracle.load(model).generate(ids, do_sample=False, **options)[0, 3:].tolist()
    [whole] = generate(model=model, prompt="ba be bi", **options)
    assert whole["token_ids"] == wanted and not whole["stopped"]
    words = whole["text"].split()
    stop = f"{words[1][1:]} {words[2][0]}"
    [cut] = generate("--stop=never", model=model, prompt="ba be bi", stop=stop, **options)
    assert cut["text"] == whole["text"].partition(stop)[0] and cut["stopped"]
    assert cut["token_ids"] == wanted[:3]


def test_a_real_chat_model_answers_as_in_transformers(tmp_path):
    messages = [{"role": "user", "content": "Name the capital of France in one word."}]
    tokenizer = AutoTokenizer.from_pretrained(pretrained(SMOLLM))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = continuation(oracle.load(pretrained(SMOLLM)), prompt, 30)
    (tmp_path / "chat.json").write_text(json.dumps(messages, indent=2))

    keys = dict(model=SMOLLM, prompt=messages[0]["content"], messages=tmp_path / "chat.json")
    printed = hone("generate", **keys, max_new_tokens=30, backend="cpu").stdout
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "Paris" in text
    assert printed == f"{text}\n\n{text}\n"


def test_the_example_learns_its_task(tmp_path):
    folder = ROOT / "examples" / "orders"
    keys = dict(
        model=SMOLLM, train_file=folder / "train.jsonl", validation_file=folder / "validation.jsonl"
    )
    settings = dict(
        lora_r=8,
        learning_rate=2e-3,
        per_device_train_batch_size=3,
        max_steps=16,
        max_eval_samples=4,
    )
    before, after = column(train(tmp_path / "out", **keys | settings), "eval_loss")
    assert after < before / 5
    assert (
        json.loads((tmp_path / "out" / "adapter_config.json").read_text())[
            "base_model_name_or_path"
        ]
        == SMOLLM
    )

    questions = write_rows(
        tmp_path / "questions.jsonl", json_lines(keys["validation_file"].read_text())[:3]
    )
    for answer in generate(model=tmp_path / "out", messages=questions, max_new_tokens=30):
        assert answer["text"].startswith("TICKET ") and answer["stopped"]
