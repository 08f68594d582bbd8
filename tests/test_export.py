"""`hone export`, against PEFT's merge and against llama.cpp."""

import json
import random
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, Qwen2Tokenizer

from support import oracle
from support.families import LONGROPE
from support.models import SMOLLM, edit_json, make_model, pretrained
from support.pairs import make_pair_model, sentences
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

TEXTS = [
    "Hello, world!",
    "Two  spaces\n\n\tand 12345 digits",
    "Héllo, 世界 🙂 it's",
    "x = f(y);\r\n  return",
]


def trained_adapter(folder, model, **settings):
    return oracle.make_adapter(folder, model, init_lora_weights=False, **settings)


@contextmanager
def llama_cpp(file):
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
            [tool("llama-server"), "--model", file, *options, *exact], stdout=stream, stderr=stream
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


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", dict(use_rslora=True)),
        ("gpt2", {}),
        ("llama", dict(target_modules=["q_proj", "lm_head"])),
        ("qwen3", dict(target_modules=["o_proj"], modules_to_save=["lm_head", "norm"])),
        ("marian", {}),
        ("t5", dict(target_modules=["q", "wi"], modules_to_save=["lm_head"])),
    ],
    ids=str,
)
def test_a_merged_folder_gives_the_adapters_logits(tmp_path, family, settings):
    model = (make_pair_model if family in ("marian", "t5") else make_model)(
        tmp_path / "model", family
    )
    adapter = trained_adapter(tmp_path / "adapter", model, **settings)
    hone("export", adapter, format="merged", output=tmp_path / "out")
    rows = [{"input_ids": [5, 9, 20, 2], "labels": [6, 7, 8, 2]}]
    wanted = oracle.logits(oracle.load(model, adapter), rows)
    torch.testing.assert_close(
        oracle.logits(oracle.load(tmp_path / "out"), rows), wanted, rtol=1e-4, atol=1e-4
    )
    assert not torch.allclose(wanted, oracle.logits(oracle.load(model), rows), atol=0.01)


def test_a_head_that_peft_saved_beside_its_adapter_counts(tmp_path):
    model = make_model(tmp_path / "model", "mistral")
    adapter = trained_adapter(tmp_path / "adapter", model, target_modules=["lm_head"])
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"] += 1
    save_file(tensors, adapter / "adapter_model.safetensors")
    hone("export", adapter, format="merged", output=tmp_path / "out")
    wanted = oracle.load(model, adapter).merge_and_unload().lm_head.weight
    torch.testing.assert_close(oracle.load(tmp_path / "out").lm_head.weight, wanted)


def test_the_sum_is_in_fp32_and_rounded_once(tmp_path):
    model = make_model(tmp_path / "model", "mistral", dtype=torch.bfloat16)
    adapter = trained_adapter(tmp_path / "adapter", model)
    exact = oracle.load(model, adapter).merge_and_unload().state_dict()
    for asked, dtype in [(None, torch.bfloat16), ("fp16", torch.float16)]:
        hone("export", adapter, "--overwrite", format="merged", type=asked, output=tmp_path / "out")
        ours = load_file(tmp_path / "out" / "model.safetensors")
        assert ours.keys() == exact.keys() and {tensor.dtype for tensor in ours.values()} == {dtype}
        alike = torch.cat([(ours[name] == exact[name].to(dtype)).flatten() for name in exact])
        assert alike.float().mean() > 0.999


def test_a_job_is_exported_on_its_worker(tmp_path, service, job):
    name = service.submit(**job, lora_r=4)
    service.hone("wait", name)
    service.hone("export", job=name, format="merged", output=tmp_path / "there")
    service.hone("download", name, output_dir=tmp_path / "adapter")
    hone("export", tmp_path / "adapter", format="merged", output=tmp_path / "here")
    for file in (tmp_path / "here").iterdir():
        assert (tmp_path / "there" / file.name).read_bytes() == file.read_bytes()
    assert "GGUF needs the model's tokenizer" in service.refusal(
        "export", job=name, format="gguf", output=tmp_path / "a.gguf"
    )
    assert {path.name for path in tmp_path.iterdir()} == {"there", "here", "adapter"}


def save_tokenizer(folder, kind):
    """One of each kind that the families have, learnt from a few texts."""
    texts = [*TEXTS[:2], *(text for row in sentences() for text in row["translation"].values())]
    learnt = (LlamaTokenizer if kind == "pieces" else Qwen2Tokenizer)().train_new_from_iterator(
        texts, 400
    )
    stored = json.loads(learnt.backend_tokenizer.to_str())["model"]
    vocabulary, merges = stored["vocab"], [tuple(merge) for merge in stored["merges"]]
    if kind == "pieces":
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        learnt = LlamaTokenizer(vocabulary, merges, add_bos_token=True, legacy=True)
    learnt.add_tokens(["<|im_end|>"], special_tokens=True)
    learnt.save_pretrained(folder)
    if kind == "llama 3":
        split = learnt.backend_tokenizer.pre_tokenizer
        pattern = json.loads(split.__getstate__())["pretokenizers"][0]["pattern"]["Regex"]
        split[0] = pre_tokenizers.Split(
            Regex(pattern.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated"
        )
        learnt.backend_tokenizer.save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


LLAMA3 = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=16,
)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("llama", "llama 3", dict(rope_parameters=LLAMA3)),
        (
            "llama",
            "pieces",
            dict(rope_parameters=dict(rope_type="linear", factor=2.0), tie_word_embeddings=False),
        ),
        ("mistral", "pieces", dict(sliding_window=None)),
        ("qwen2", "qwen", dict(use_sliding_window=False, rope_parameters=YARN)),
        ("qwen3", "qwen", {}),
        ("phi3", "pieces", dict(sliding_window=None, **LONGROPE)),
        ("olmo2", "llama 3", dict(attention_bias=False)),
    ],
    ids=["llama 3", "llama 2", "mistral", "qwen2", "qwen3", "phi3", "olmo2"],
)
def test_llama_cpp_runs_each_family_as_transformers_does(tmp_path, family, kind, changes):
    model = make_model(tmp_path / "model", family, vocab_size=704, **changes)
    save_tokenizer(model, kind)
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert len(tokenizer) < 704
    adapter = trained_adapter(tmp_path / "adapter", model)
    hone(
        "export",
        adapter,
        format="gguf",
        type="f32",
        eos_token="<|im_end|>",
        output=tmp_path / "model.gguf",
    )
    prompt = random.Random(0).choices(range(3, 300), k=60)
    wanted = oracle.logits(oracle.load(model, adapter), [{"input_ids": prompt, "labels": prompt}])[
        -1
    ].log_softmax(0)
    with llama_cpp(tmp_path / "model.gguf") as call:
        for text in [*TEXTS, "We ship the wool rug<|im_end|>"]:
            assert (
                call("tokenize", content=text, add_special=True)["tokens"]
                == tokenizer(text).input_ids
            )
        best = call(
            "completion",
            prompt=prompt,
            n_predict=1,
            n_probs=20,
            temperature=0,
            grammar='root ::= "a"',
        )
    tops = best["completion_probabilities"][0]["top_logprobs"]
    assert [top["logprob"] for top in tops] == pytest.approx(
        [wanted[top["id"]].item() for top in tops], abs=1e-3
    )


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
    model = make_model(tmp_path / "model", "mistral", vocab_size=704)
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


def test_what_cannot_be_exported_is_refused_and_nothing_is_lost(tmp_path, job):
    def export(model=job["model"], **keys):
        return refusal("export", model, **dict(format="gguf", output=tmp_path / "out") | keys)

    assert "must be merged or gguf" in export(format="onnx")
    assert "the type must be" in export(format="merged", type="q8_0")
    assert "lora_r does not apply to an export" in export(lora_r=2)
    assert "this model is gpt2" in export(make_model(tmp_path / "gpt2", "gpt2"))
    assert "must name a file" in export(output=tmp_path)
    assert "is not empty" in export(format="merged", output=tmp_path)
    assert "so it cannot go there" in export(format="merged", output=job["model"], overwrite=True)
    adapter = trained_adapter(tmp_path / "adapter", job["model"])
    assert "so it cannot go there" in export(
        adapter, format="merged", output=job["model"], overwrite=True
    )
    weights = job["model"] / "model.safetensors"
    assert "so it cannot go there" in export(adapter, output=weights, overwrite=True)
    assert not (tmp_path / "out").exists()
    (tmp_path / "out").write_text("mine")
    assert "pass --overwrite" in export()
    assert "needs the model's tokenizer" in export(overwrite=True)
    assert (tmp_path / "out").read_text() == "mine"
