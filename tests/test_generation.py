import json

import torch
from transformers import AutoTokenizer

from support import oracle
from support.families import LONGROPE, each_family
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
