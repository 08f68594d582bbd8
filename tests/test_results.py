"""A result is the model that was trained, wherever it is loaded."""

import json
import shutil

import gguf
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from support import oracle, samples
from support.chats import CHAT, Check
from support.models import SMOLLM, copy_pretrained, counting_rows, edit_json, make_model
from support.programs import ROOT, column, hone, refusal, train, write_rows

TEXT = "It is the oak shelf.\n\n1. Go"
TEMPLATE = (ROOT / "tests" / "templates" / "spaced_result.jinja").read_text()


def with_tokenizer(folder, family="llama", **settings):
    make_model(folder, family, vocab_size=49152, eos_token_id=0, pad_token_id=None)
    copy_pretrained(SMOLLM, folder, "tokenizer.json", "tokenizer_config.json")
    edit_json(folder / "tokenizer_config.json", **settings)
    return folder


def export(source, output, **keys):
    hone("export", source, output=output, **{"format": "merged"} | keys)
    return output


def loss_of(model, rows, folder, **keys):
    hone("run", model=model, validation_file=rows, output_dir=folder, backend="cpu", **keys)
    return json.loads((folder / "eval_results.json").read_text())["eval_loss"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", dict(tokenizer_class="LlamaTokenizerFast")),
        ("mistral", dict(tokenizer_class="LlamaTokenizerFast")),
        ("llama", dict(tokenizer_class="LlamaTokenizerFast")),
        ("llama", {}),
    ],
)
def test_a_results_tokenizer_gives_the_tokens_that_were_trained(tmp_path, family, settings):
    model = with_tokenizer(tmp_path / "model", family, **settings)
    keys = dict(model=model, train_file=write_rows(tmp_path / "rows.jsonl", [{"text": TEXT}]))
    ids = Check(**keys).examples[0]["input_ids"][:-1]
    train(tmp_path / "out", **keys, lora_r=2, max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer(TEXT)["input_ids"] == ids and tokenizer.decode(ids) == TEXT
    assert Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json")).encode(TEXT).ids == ids
    assert str(tmp_path) not in (tmp_path / "out" / "README.md").read_text()


def test_settings_of_a_tokenizer_count_as_in_transformers(tmp_path, examples_of):
    model = with_tokenizer(tmp_path / "model", split_special_tokens=True)
    text = "Write <|im_start|> as it is."
    (example,) = examples_of(model, [{"text": text}])
    assert example["input_ids"][:-1] == AutoTokenizer.from_pretrained(model)(text)["input_ids"]

    edit_json(model / "tokenizer_config.json", split_special_tokens=None)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'other' }}"}))
    (example,) = examples_of(model, [{"messages": CHAT}])
    assert (
        example["input_ids"]
        == AutoTokenizer.from_pretrained(model).apply_chat_template(CHAT)["input_ids"]
    )


def test_a_long_text_has_the_tokens_of_one_piece(tmp_path, chat_model):
    text = "".join(f"Wörd {at * at} of\n\n  many. " for at in range(90_000))
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text}])
    (example,) = Check(model=chat_model, train_file=rows, max_length=10**7).examples
    assert example["input_ids"][:-1] == AutoTokenizer.from_pretrained(chat_model)(text)["input_ids"]


def test_an_adapter_that_is_taught_a_template_stops_everywhere(tmp_path):
    model = with_tokenizer(
        tmp_path / "model", chat_template=None, eos_token="<|endoftext|>", bos_token=None
    )
    # The answer opens with a special token.
    chat = [CHAT[0], CHAT[1] | {"content": "<repo_name>Hi."}]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": chat}])
    keys = dict(model=model, train_file=rows, chat_template="chatml", lora_r=4)
    out = tmp_path / "out"
    train(
        out, **keys, modules_to_save="lm_head", max_steps=40, learning_rate=3e-2, save_strategy="no"
    )
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.eos_token == "<|im_end|>"
    prompt = tokenizer.apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )
    ids = PeftModel.from_pretrained(oracle.load(model), out).generate(**prompt, max_new_tokens=30)[
        0
    ]
    assert (
        tokenizer.decode(ids[prompt["input_ids"].size(1) :])
        == "<repo_name>Hi.<|im_end|><|endoftext|>"
    )
    assert hone("generate", model=out, prompt=CHAT[0]["content"]).stdout == "<repo_name>Hi.\n"


def test_gguf_has_the_start_token_and_the_templates_of_training(tmp_path):
    def fields(model, name, **keys):
        file = export(model, tmp_path / name, format="gguf", **keys)
        return {
            key: field.contents()
            for key, field in gguf.GGUFReader(file).fields.items()
            if "token_type" not in key and "merges" not in key and "tokens" not in key
        }

    model = with_tokenizer(tmp_path / "model", "qwen2", bos_token=None)
    found = fields(model, "a.gguf", chat_template="alpaca")
    assert found["tokenizer.chat_template"].startswith('{%- set bos_token = "" %}')

    edit_json(
        model / "tokenizer_config.json",
        bos_token="<|endoftext|>",
        tokenizer_class="PreTrainedTokenizerFast",
    )
    start = {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}
    single = [
        {"SpecialToken": {"id": start["id"], "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    framing = dict(
        type="TemplateProcessing", single=single, pair=single, special_tokens={start["id"]: start}
    )
    edit_json(model / "tokenizer.json", post_processor=framing)
    assert fields(model, "b.gguf", chat_template="llama3")["tokenizer.ggml.add_bos_token"]

    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATE)
    (model / "chat_template.jinja").write_text(TEMPLATE + " ")
    found = fields(model, "c.gguf")
    assert not found["tokenizer.ggml.add_bos_token"]
    assert found["tokenizer.chat_template.tool_use"] == TEMPLATE
    merged = AutoTokenizer.from_pretrained(export(model, tmp_path / "merged"))
    assert merged.chat_template == {"default": TEMPLATE + " ", "tool_use": TEMPLATE}


def test_the_weights_are_those_that_transformers_takes(tmp_path, validation_file):
    model = make_model(tmp_path / "model", shard_size="30KB")
    shutil.copy(make_model(tmp_path / "other", initializer_range=0.5) / "model.safetensors", model)
    rows = counting_rows(9, seed=1)
    wanted = oracle.loss(oracle.load(model), rows)
    assert loss_of(model, validation_file, tmp_path / "a") == pytest.approx(wanted, rel=1e-5)

    for shard in model.glob("model-*"):
        shard.unlink()
    oracle.make_adapter(model, tmp_path / "other", init_lora_weights=False)
    edit_json(model / "adapter_config.json", base_model_name_or_path="owner/elsewhere")
    wanted = oracle.logits(oracle.load(tmp_path / "other", model), rows)
    assert torch.allclose(
        oracle.logits(oracle.load(export(model, tmp_path / "b")), rows), wanted, atol=1e-3
    )


def test_an_adapter_with_a_config_and_spare_targets_is_an_adapter(tmp_path, job):
    targets = ["q_proj", "qkv_proj"]
    adapter = oracle.make_adapter(
        tmp_path / "adapter", job["model"], target_modules=targets, init_lora_weights=False
    )
    shutil.copy(job["model"] / "config.json", adapter)
    rows = counting_rows(3)
    merged = oracle.load(export(adapter, tmp_path / "merged"))
    assert torch.allclose(
        oracle.logits(merged, rows),
        oracle.logits(oracle.load(job["model"], adapter), rows),
        atol=1e-4,
    )
    train(tmp_path / "out", **job | dict(model=None, max_steps=1), adapter_name_or_path=adapter)


@pytest.mark.parametrize(
    ("family", "saved"), [("llama", None), ("qwen2", None), ("qwen2", ["lm_head", "embed_tokens"])]
)
def test_an_adapter_with_added_tokens_gives_a_larger_model(tmp_path, job, family, saved):
    base = oracle.load(make_model(tmp_path / "base", family))
    base.resize_token_embeddings(70)
    config = LoraConfig(
        r=2, target_modules=["q_proj"], init_lora_weights=False, modules_to_save=saved
    )
    tuned = get_peft_model(base, config)
    tuned.save_pretrained(tmp_path / "adapter")
    rows = [{"input_ids": [69, 5, 68], "labels": [69, 5, 68]}]
    keys = job | dict(
        model=None,
        max_steps=1,
        learning_rate=0,
        train_file=write_rows(tmp_path / "rows.jsonl", rows),
    )
    train(tmp_path / "further", **keys, adapter_name_or_path=tmp_path / "adapter")
    for name in ("adapter", "further"):
        merged = oracle.load(export(tmp_path / name, tmp_path / f"merged-{name}"))
        assert torch.allclose(oracle.logits(merged, rows), oracle.logits(tuned, rows), atol=1e-5)


def test_an_export_of_qlora_has_the_loss_that_training_reported(tmp_path, job, validation_file):
    model = make_model(tmp_path / "model", hidden_size=64, intermediate_size=64)
    keys = job | dict(model=model, validation_file=validation_file, load_in_4bit=True, lora_r=4)
    trained = column(train(tmp_path / "out", **keys), "eval_loss")[-1]
    merged = export(tmp_path / "out", tmp_path / "merged")
    assert loss_of(merged, validation_file, tmp_path / "a") == pytest.approx(trained, rel=1e-5)
    unrounded = export(tmp_path / "out", tmp_path / "unrounded", load_in_4bit=False)
    assert loss_of(unrounded, validation_file, tmp_path / "b") != pytest.approx(trained, rel=1e-5)


def test_a_base_is_pinned_by_all_of_its_bytes(tmp_path, job):
    model = make_model(tmp_path / "model")
    keys = job | dict(model=model, lora_r=2, save_steps=4, backend="cpu")
    train(tmp_path / "out", **keys)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][-1, -1] += 1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    resumed = dict(
        output_dir=tmp_path / "again", resume_from_checkpoint=tmp_path / "out" / "checkpoint-4"
    )
    assert "differ in their frozen weights" in refusal("run", **keys, **resumed)
    message = refusal("export", tmp_path / "out", format="merged", output=tmp_path / "merged")
    assert "are not those that the adapter was trained on" in message


def test_an_export_refuses_a_base_whose_config_has_changed(tmp_path, job):
    model = make_model(tmp_path / "model")
    train(tmp_path / "out", **job | dict(model=model, lora_r=2, max_steps=1))
    edit_json(model / "config.json", rms_norm_eps=0.1)
    message = refusal("export", tmp_path / "out", format="merged", output=tmp_path / "merged")
    assert "the settings in the config.json of" in message


def test_a_manifest_must_vouch_for_what_is_resumed(tmp_path):
    keys = samples.unpack("format-2", tmp_path) | dict(
        resume_from_checkpoint=tmp_path / "checkpoint-4"
    )
    (tmp_path / "checkpoint-4" / "manifest.json").write_text("{}")
    assert "manifest.json does not list" in refusal("run", **keys, output_dir=tmp_path / "out")
    assert "manifest.json does not list" in refusal("check", **keys)


def test_the_same_rows_go_on_with_corrected_tokens_and_other_rows_do_not(tmp_path):
    model = with_tokenizer(tmp_path / "model")
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}, {"messages": CHAT[:2]}])
    keys = dict(model=model, train_file=rows, lora_r=2, max_steps=2, save_steps=1, backend="cpu")
    train(tmp_path / "out", **keys)
    checkpoint = tmp_path / "out" / "checkpoint-1"
    keys["resume_from_checkpoint"] = checkpoint
    state = json.loads((checkpoint / "resume_state.json").read_text())

    def pretend(**changes):
        edit_json(
            checkpoint / "resume_state.json",
            pinned=state["pinned"] | {"training tokens": "0" * 64},
            **changes,
        )
        samples.reseal(checkpoint)

    pretend()
    assert (
        "goes on with the corrected tokens" in hone("run", **keys, output_dir=tmp_path / "a").stderr
    )
    other = write_rows(tmp_path / "other.jsonl", [{"messages": CHAT}] * 3)
    assert "give the checkpoint as adapter_name_or_path" in refusal(
        "check", **keys | dict(train_file=other)
    )
    pretend(format_version=2, source_sha256=None)
    assert (
        "goes on with the corrected tokens" in hone("run", **keys, output_dir=tmp_path / "b").stderr
    )
    assert "differ in their training tokens" in refusal("check", **keys | dict(train_file=other))


def test_code_that_a_config_names_is_neither_run_nor_promised(tmp_path, job):
    model = shutil.copytree(job["model"], tmp_path / "model")
    edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    keys = job | dict(model=model, max_steps=1)
    assert "Hone runs none" in refusal("check", **keys, trust_remote_code=True)
    train(tmp_path / "out", **keys)
    assert "auto_map" not in (tmp_path / "out" / "config.json").read_text()
