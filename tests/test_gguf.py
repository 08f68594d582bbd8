"""GGUF files, against a real llama.cpp."""

import json
import os
import random
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy
import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from support import oracle
from support.families import LONGROPE, SLIDING_AND_FULL, YARN, of_text_model
from support.models import SMOLLM, make_model, pretrained
from support.programs import (
    ROOT,
    eventually,
    generate,
    hone,
    json_lines,
    refusal,
    tool,
    train,
    write_rows,
)
from support.third_party import free_addresses
from support.vocabularies import ROWS, TEXTS, save_tokenizer

LLAMA3 = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=16,
)
GEMMA = dict(query_pre_attn_scalar=16)
GEMMA4 = dict(layer_types=SLIDING_AND_FULL * 2, num_hidden_layers=4)
# A family, its kind of tokenizer, and what llama.cpp needs otherwise than its tiny config has it.
CASES = {
    "llama 3": ("llama", "llama 3", dict(rope_parameters=LLAMA3)),
    "llama 2": (
        "llama",
        "pieces",
        dict(rope_parameters=dict(rope_type="linear", factor=2.0), tie_word_embeddings=False),
    ),
    "mistral": ("mistral", "pieces", dict(sliding_window=None)),
    "qwen2": ("qwen2", "qwen", dict(use_sliding_window=False, rope_parameters=YARN)),
    "qwen3": ("qwen3", "qwen", {}),
    "phi3": ("phi3", "pieces", dict(sliding_window=None, **LONGROPE)),
    "phi4": ("phi3", "o200k", dict(sliding_window=None, tie_word_embeddings=True)),
    "olmo2": ("olmo2", "cl100k", dict(attention_bias=False, tie_word_embeddings=True)),
    "olmo3": (
        "olmo3",
        "cl100k",
        dict(rope_scaling=dict(YARN, rope_theta=5e5, attention_factor=1.3)),
    ),
    "gemma2": ("gemma2", "gemma", GEMMA),
    "gemma3_text": ("gemma3_text", "gemma", GEMMA),
    "gemma3": ("gemma3", "gemma", GEMMA),
    "gemma4_text": ("gemma4_text", "gemma", GEMMA4),
    "gemma4": ("gemma4", "gemma", GEMMA4),
    "gemma4_moe": ("gemma4_moe", "gemma", {}),
    "gemma4_unified": ("gemma4_unified", "gemma", {}),
    "smollm3": ("smollm3", "llama 3", dict(num_hidden_layers=4, no_rope_layer_interval=4)),
    "granite 3": ("granite", "cl100k", dict(attention_bias=True, mlp_bias=True)),
    "granite 4": ("granitemoehybrid", "cl100k", {}),
    "granite 4 without rope": ("granitemoehybrid", "cl100k", dict(position_embedding_type="nope")),
    "ministral": ("ministral", "tekken", dict(sliding_window=64)),
    "ministral3": ("ministral3", "tekken", {}),
    "mistral3": (
        "mistral3",
        "tekken",
        dict(rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)),
    ),
    "mixtral": ("mixtral", "pieces", dict(sliding_window=None)),
    "qwen3_moe": ("qwen3_moe", "qwen", dict(mlp_only_layers=[], norm_topk_prob=True)),
    "qwen3_5_text": ("qwen3_5_text", "qwen3.5", {}),
    "qwen3_5": ("qwen3_5", "qwen3.5", dict(linear_num_value_heads=6)),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3.5", {}),
    "gpt_oss": ("gpt_oss", "o200k", dict(rope_parameters=YARN)),
}
PROMPT = random.Random(0).choices(range(5, 300), k=60)


@contextmanager
def llama_cpp(file, *more):
    """Gives a function that calls llama.cpp's server, which has loaded the file."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        "--port",
        str(port),
        "--threads",
        "1",
        "--ctx-size",
        "256",
        "--parallel",
        "1",
        "--no-warmup",
    ]
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    log = file.with_suffix(".log")
    with log.open("w") as stream:
        server = subprocess.Popen(
            [tool("llama-server"), "--model", file, *options, *exact, *more],
            stdout=stream,
            stderr=stream,
        )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, **body):
        return json.load(direct.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()))

    def is_ready():
        assert server.poll() is None, log.read_text()
        with suppress(OSError):
            return call("tokenize", content="")

    try:
        eventually(is_ready)
        yield call
    finally:
        server.kill()
        server.wait()


def make_case(folder, name, **more):
    family, kind, changes = CASES[name]
    make_model(folder, family, **of_text_model(family, vocab_size=ROWS, **changes | more))
    save_tokenizer(folder, kind)
    return folder


def largest_error(call, model):
    """Of the log-probabilities of llama.cpp's likeliest tokens after the prompt."""
    wanted = oracle.logits(model, [{"input_ids": PROMPT, "labels": PROMPT}])[-1].log_softmax(0)
    best = call(
        "completion", prompt=PROMPT, n_predict=1, n_probs=20, temperature=0, grammar='root ::= "a"'
    )
    tops = best["completion_probabilities"][0]["top_logprobs"]
    assert len(tops) == 20
    return max(abs(top["logprob"] - wanted[top["id"]].item()) for top in tops)


@pytest.mark.parametrize("name", CASES)
def test_llama_cpp_runs_each_family_as_transformers_does(tmp_path, name):
    model = make_case(tmp_path / "model", name)
    tokenizer = AutoTokenizer.from_pretrained(model)
    adapter = oracle.make_adapter(tmp_path / "adapter", model, init_lora_weights=False)
    file = tmp_path / "model.gguf"
    hone("export", adapter, format="gguf", type="f32", eos_token="<|im_end|>", output=file)
    with llama_cpp(file) as call:
        for text in [*TEXTS, "We ship the wool rug<|im_end|>"]:
            ids = call("tokenize", content=text, add_special=True)["tokens"]
            assert ids == tokenizer(text).input_ids, text
        spaced = tokenizer("Two   spaces", add_special_tokens=False).input_ids
        assert call("detokenize", tokens=spaced)["content"].strip() == "Two   spaces"
        error = largest_error(call, oracle.load(model, adapter))
        assert error < 1e-3


# Between them, they have every kind of tensor.
@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe", "qwen3_5_moe", "gpt_oss"])
def test_the_smaller_types_change_only_the_rounding(tmp_path, name):
    model = make_case(tmp_path / "model", name)
    for kind, bound in {"f16": 0.01, "bf16": 0.05, "q8_0": 0.1}.items():
        file = tmp_path / f"{kind}.gguf"
        hone("export", model, format="gguf", type=kind, output=file)
        types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
        assert types["token_embd.weight"] == kind.upper()
        assert types.get("blk.0.ffn_gate_inp.weight", "F32") == "F32"
        with llama_cpp(file) as call:
            error = largest_error(call, oracle.load(model))
            assert error < bound


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma2", dict(query_pre_attn_scalar=4), "query_pre_attn_scalar of 16"),
        ("gemma2", dict(tie_word_embeddings=False), "tie_word_embeddings"),
        ("gemma2", dict(final_logit_softcapping=None), "final_logit_softcapping"),
        ("gemma3_text", dict(hidden_activation="silu"), "activation gelu_pytorch_tanh"),
        ("gemma3_text", dict(layer_types=SLIDING_AND_FULL[::-1]), "layer_types"),
        ("gemma4_text", dict(num_kv_shared_layers=1), "num_kv_shared_layers"),
        ("smollm3", dict(no_rope_layer_interval=2), "no_rope_layers"),
        ("olmo3", dict(rope_scaling=dict(YARN, rope_theta=5e5, beta_fast=8.0)), "beta_fast"),
        ("qwen2", dict(rope_parameters=dict(YARN, truncate=False)), "truncate"),
        ("qwen3_moe", dict(mlp_only_layers=[1]), "mlp_only_layers"),
        ("qwen3_moe", dict(norm_topk_prob=False), "norm_topk_prob"),
        ("qwen3_5_text", dict(linear_key_head_dim=32), "linear_key_head_dim"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(tmp_path, name, changes, words):
    model = make_case(tmp_path / "model", name, **changes)
    assert words in refusal("export", model, format="gguf", output=tmp_path / "model.gguf")


def test_the_published_rope_of_gpt_oss_gets_a_warning(tmp_path):
    model = make_case(tmp_path / "model", "gpt_oss", rope_parameters=dict(YARN, truncate=False))
    log = hone("export", model, format="gguf", output=tmp_path / "model.gguf").stderr
    assert "llama.cpp ignores yarn's truncate" in log


@pytest.mark.long
def test_a_real_tuned_model_gives_the_same_answer_in_llama_cpp(tmp_path):
    rows = json_lines((ROOT / "examples" / "orders" / "train.jsonl").read_text())
    keys = dict(
        lora_r=8,
        learning_rate=2e-3,
        max_steps=10,
        per_device_train_batch_size=2,
        save_strategy="no",
    )
    train(
        tmp_path / "tuned",
        model=SMOLLM,
        train_file=write_rows(tmp_path / "rows.jsonl", rows[:20]),
        **keys,
    )
    question = rows[-1]["messages"][:-1]
    asked = dict(
        messages=write_rows(tmp_path / "question.jsonl", [{"messages": question}]),
        max_new_tokens=60,
    )
    [ours] = generate(model=tmp_path / "tuned", **asked)
    assert ours["stopped"] and ours["text"].startswith("TICKET")

    tokenizer = AutoTokenizer.from_pretrained(pretrained(SMOLLM))
    for kind in ("f16", "bf16", "q8_0"):
        hone(
            "export", tmp_path / "tuned", format="gguf", type=kind, output=tmp_path / f"{kind}.gguf"
        )
        with llama_cpp(tmp_path / f"{kind}.gguf") as call:
            ids = call(
                "tokenize",
                content=call("apply-template", messages=question)["prompt"],
                add_special=True,
            )
            assert (
                ids["tokens"]
                == tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
            )
            for text in TEXTS:
                assert call("tokenize", content=text)["tokens"] == tokenizer(text).input_ids
            [choice] = call("v1/chat/completions", messages=question, temperature=0, max_tokens=60)[
                "choices"
            ]
        assert (choice["message"]["content"], choice["finish_reason"]) == (ours["text"], "stop")


def test_q8_0_is_that_of_ggufs_own_package(tmp_path):
    model = make_model(tmp_path / "model", "mistral", vocab_size=ROWS)
    save_tokenizer(model, "pieces")
    log = hone("export", model, format="gguf", type="q8_0", output=tmp_path / "model.gguf").stderr
    assert "2 matrices stay in f16" in log and "the file's context is 5 tokens" in log
    tensors = {
        tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    exact = load_file(model / "model.safetensors")["lm_head.weight"].numpy()
    assert numpy.array_equal(
        tensors["output.weight"], gguf.quantize(exact, gguf.GGMLQuantizationType.Q8_0)
    )


@pytest.mark.parametrize("name", ["llama 3", "phi3", "qwen3_5"])
def test_llama_cpp_applies_an_adapter_alone_to_its_base(tmp_path, name):
    model = make_case(tmp_path / "model", name)
    settings = dict(init_lora_weights=False, use_rslora=True, rank_pattern={"down_proj": 2})
    if name == "qwen3_5":
        settings["target_modules"] = r".*language_model.*(_proj|in_proj_\w+)"
    adapter = oracle.make_adapter(tmp_path / "adapter", model, **settings)
    hone("export", model, format="gguf", type="f32", output=tmp_path / "base.gguf")
    hone("export", adapter, format="gguf_adapter", type="f32", output=tmp_path / "lora.gguf")
    with llama_cpp(tmp_path / "base.gguf", "--lora", tmp_path / "lora.gguf") as call:
        assert largest_error(call, oracle.load(model, adapter)) < 1e-3


def test_an_adapter_that_llama_cpp_cannot_apply_is_refused(tmp_path):
    model = make_case(tmp_path / "model", "qwen3")
    dora = oracle.make_adapter(tmp_path / "dora", model, use_dora=True)
    for folder, words in [(model, "needs an adapter"), (dora, "with DoRA")]:
        assert words in refusal(
            "export", folder, format="gguf_adapter", output=tmp_path / "lora.gguf"
        )


@pytest.mark.parametrize("width", [256, 96])
def test_q4_k_m_has_llama_cpps_mix_and_rounds_as_closely(tmp_path, width):
    shape = dict(
        hidden_size=width, intermediate_size=256, num_hidden_layers=4, tie_word_embeddings=False
    )
    model = make_case(tmp_path / "model", "llama 3", **shape)
    files = {name: tmp_path / f"{name}.gguf" for name in ("f32", "q4_k_m", "theirs")}
    for kind in ("f32", "q4_k_m"):
        hone("export", model, format="gguf", type=kind, output=files[kind])
    subprocess.run(
        [tool("llama-quantize"), files["f32"], files["theirs"], "Q4_K_M"],
        check=True,
        capture_output=True,
    )
    exact, ours, theirs = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors} for file in files.values()
    )
    assert {name: one.tensor_type for name, one in ours.items()} == {
        name: one.tensor_type for name, one in theirs.items()
    }
    for name in exact:
        own, other = (
            numpy.linalg.norm(
                gguf.dequantize(one[name].data, one[name].tensor_type) - exact[name].data
            )
            for one in (ours, theirs)
        )
        assert own <= 1.02 * other, name
    with llama_cpp(files["q4_k_m"]) as call:
        assert (
            call("completion", prompt=PROMPT, n_predict=1, grammar='root ::= "a"')["content"] == "a"
        )


def test_ollama_writes_chats_as_the_models_template_does(tmp_path):
    template = (
        "{% if messages[0].role != 'system' %}"
        '<|im_start|>system\n"""Be {{ \'{{\' }} brief<|im_end|>\n{% endif %}'
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\nSo:{% endif %}"
    )
    (tmp_path / "own.jinja").write_text(template)
    model = make_case(tmp_path / "model", "qwen3", max_position_embeddings=256)
    hone(
        "export",
        model,
        format="ollama",
        chat_template=tmp_path / "own.jinja",
        output=tmp_path / "out",
    )
    [address] = free_addresses(1)
    environment = os.environ | dict(OLLAMA_HOST=address, HOME=str(tmp_path), OLLAMA_NO_CLOUD="1")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ollama(*words):
        return subprocess.run(
            [tool("ollama"), *words], env=environment, capture_output=True, text=True
        )

    def chat(**body):
        return json.load(
            direct.open(
                f"http://{address}/api/chat",
                json.dumps(body | dict(model="tuned", stream=False)).encode(),
            )
        )

    with (tmp_path / "ollama.log").open("w") as log:
        server = subprocess.Popen(
            [tool("ollama"), "serve"], env=environment, stdout=log, stderr=log
        )
    try:
        eventually(lambda: ollama("list").returncode == 0)
        created = ollama("create", "tuned", "-f", tmp_path / "out" / "Modelfile")
        assert created.returncode == 0, created.stderr
        tokenizer = AutoTokenizer.from_pretrained(model)
        for roles in (["user"], ["system", "user", "assistant", "user"]):
            messages = [{"role": role, "content": f"We ship {n}"} for n, role in enumerate(roles)]
            wanted = tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, tokenize=False
            )
            assert (
                chat(messages=messages, _debug_render_only=True)["_debug_info"]["rendered_template"]
                == wanted
            )
        answer = chat(messages=messages, options=dict(num_predict=1, temperature=0))
        assert answer["prompt_eval_count"] == len(tokenizer(wanted).input_ids)
    finally:
        server.terminate()
        server.wait()
