"""LLaVA and LLaVA-NeXT, against transformers and PEFT."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoProcessor

from support import llava, oracle, samples
from support.bnb import load_in_4bit
from support.llava import COLOURS, QUESTION, make_llava, naming_rows, token_rows
from support.models import edit_json, make_model
from support.parity import compare
from support.programs import (
    assert_plan_meets_peak,
    column,
    generate,
    hone,
    outcome_of,
    refusal,
    train,
    write_rows,
)

KINDS = ["llava", "llava_next"]
# The images of each row. In fours, the third step has none.
COUNTS = [1, 2, 0, 1, 1, 1, 3, 1, 0, 0, 0, 0, 1, 0]
LANGUAGE_BLOCKS = r"model\.language_model\..*_proj"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: make_llava(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture(scope="module")
def naming(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("naming")
    return dict(
        model=models["llava"],
        train_file=write_rows(folder / "train.jsonl", naming_rows(folder, 24)),
        per_device_train_batch_size=6,
        learning_rate=1e-2,
        max_steps=8,
        save_strategy="no",
    )


def compare_on_pictures(folder, model, adapter=None, **only_hone):
    rows, held_out = token_rows(folder, model, COUNTS), token_rows(folder, model, [1, 0, 2], seed=1)
    compare(folder, model, adapter, rows, held_out, only_hone)


def answers_of(model, processor, rows):
    texts = []
    for row in rows:
        parts = [{"type": "image", "path": row["image"]}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        tokens = model.eval().generate(**inputs, max_new_tokens=6, do_sample=False)
        texts.append(
            processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        )
    return texts


def ask(model, rows, folder, **keys):
    beside = [row | {"image": Path(row["image"]).name} for row in rows]
    file = write_rows(folder / "questions.jsonl", beside)
    return [
        answer["text"] for answer in generate(model=model, messages=file, max_new_tokens=6, **keys)
    ]


@pytest.mark.parametrize(
    ("kind", "build", "keys"),
    [
        ("llava", {}, {}),
        ("llava_next", {}, {}),
        (
            "llava",
            dict(tower="siglip", language="qwen2", old_layout=False, vision_feature_layer=-1),
            dict(freeze_vision_tower=False, vision_tower_lr=1e-3),
        ),
        (
            "llava",
            dict(language="mistral", vision_feature_layer=[0, -2]),
            dict(freeze_vision_tower=False, gradient_checkpointing=True),
        ),
        (
            "llava_next",
            dict(tower="siglip", old_layout=False),
            dict(mm_projector_lr=1e-2, max_tokens_per_pass=1),
        ),
        (
            "llava_next",
            {},
            dict(freeze_vision_tower=False, mm_projector_lr=1e-3, vision_tower_lr=5e-4),
        ),
    ],
    ids=str,
)
def test_every_step_follows_trainer(tmp_path, kind, build, keys):
    compare_on_pictures(tmp_path, make_llava(tmp_path / "model", kind, **build), **keys)


def test_the_projector_alone_follows_trainer(tmp_path, models):
    model = models["llava"]
    rows, held_out = (
        token_rows(tmp_path, model, 7 * [1, 2]),
        token_rows(tmp_path, model, [1, 0], seed=1),
    )
    compare(tmp_path, model, None, rows, held_out, dict(freeze_language_model=True))
    before, after = (oracle.load(folder).state_dict() for folder in (model, tmp_path / "result"))
    assert {name.split(".")[1] for name in before if not before[name].equal(after[name])} == {
        "multi_modal_projector"
    }


@pytest.mark.parametrize("kind", KINDS)
def test_lora_with_the_projector_follows_peft(tmp_path, models, kind):
    adapter = oracle.make_adapter(
        tmp_path / "adapter",
        models[kind],
        target_modules=LANGUAGE_BLOCKS,
        modules_to_save=["multi_modal_projector"],
    )
    compare_on_pictures(tmp_path, models[kind], adapter)


@pytest.mark.parametrize("method", [{}, dict(lora_r=8), dict(lora_r=8, load_in_4bit=True)], ids=str)
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_precision_and_method_learns_from_the_image(
    tmp_path, models, naming, kind, dtype, method
):
    held_out = naming_rows(tmp_path, 9, seed=1)
    swapped = [
        row | {"image": other["image"]}
        for row, other in zip(held_out, held_out[1:] + held_out[:1], strict=True)
    ]
    keys = naming | method | dict(model=models[kind], dtype=dtype, max_steps=60)
    state = train(
        tmp_path / "out",
        **keys,
        validation_file=write_rows(tmp_path / "right.jsonl", held_out),
        test_file=write_rows(tmp_path / "swapped.jsonl", swapped),
    )
    losses = column(state, "loss")
    assert all(map(math.isfinite, losses)) and losses[-1] < 0.7 * losses[0]
    with_swapped = json.loads((tmp_path / "out" / "predict_results.json").read_text())[
        "predict_loss"
    ]
    assert column(state, "eval_loss")[-1] < with_swapped - 0.3


@pytest.mark.parametrize("targets", ["q_proj", "all-linear"])
@pytest.mark.parametrize("freezes_tower", [True, False])
def test_an_adapter_reaches_only_the_language_model_and_holds_the_projector(
    tmp_path, naming, targets, freezes_tower
):
    out = tmp_path / "out"
    train(
        out,
        **naming | dict(save_strategy="steps", save_steps=4),
        lora_r=4,
        lora_target_modules=targets,
        freeze_vision_tower=freezes_tower,
    )
    saved = ["multi_modal_projector"] + ([] if freezes_tower else ["vision_tower"])
    for folder in (out / "checkpoint-4", out):
        config = json.loads((folder / "adapter_config.json").read_text())
        assert isinstance(config["target_modules"], str) and config["modules_to_save"] == saved
        names = list(load_file(folder / "adapter_model.safetensors"))
        adapted = [name for name in names if "lora_" in name]
        assert all(
            name.startswith("base_model.model.model.language_model.layers.") for name in adapted
        )
        assert len(adapted) == 2 * 2 * (1 if targets == "q_proj" else 7)
        assert {name.split(".")[3] for name in names if name not in adapted} == set(saved)
        oracle.load(naming["model"], folder)


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_answers_alike_in_hone_in_peft_and_merged(tmp_path, models, naming, kind):
    out, merged = tmp_path / "out", tmp_path / "merged"
    train(out, **naming | dict(model=models[kind], max_steps=60), lora_r=8)
    hone("export", out, format="merged", output=merged)
    rows = naming_rows(tmp_path, 6, seed=1)
    ours = ask(out, rows, tmp_path)
    assert [text.strip() for text in ours] == 2 * COLOURS
    assert (
        answers_of(oracle.load(models[kind], out), AutoProcessor.from_pretrained(out), rows) == ours
    )
    assert answers_of(oracle.load(merged), AutoProcessor.from_pretrained(merged), rows) == ours
    assert generate(model=merged, image=rows[1]["image"], prompt=QUESTION)[0]["text"] == ours[1]
    theirs = oracle.load(models[kind], out).merge_and_unload().state_dict()
    torch.testing.assert_close(oracle.load(merged).state_dict(), theirs)
    assert "llava" in refusal("export", out, format="gguf", output=tmp_path / "model.gguf").lower()


def test_a_base_that_is_stored_in_4_bits_trains_its_projector_whole(tmp_path, models, naming):
    stored = tmp_path / "stored"
    load_in_4bit(models["llava"], kind=transformers.AutoModelForImageTextToText).save_pretrained(
        stored
    )
    AutoProcessor.from_pretrained(models["llava"]).save_pretrained(stored)
    keys = naming | dict(model=stored, lora_r=4)
    assert "PEFT cannot load the adapter onto it" in hone("check", **keys).stderr
    losses = column(train(tmp_path / "out", **keys), "loss")
    assert losses[-1] < losses[0]
    tensors = load_file(tmp_path / "out" / "adapter_model.safetensors")
    projector = tensors["base_model.model.model.multi_modal_projector.linear_1.weight"]
    assert len(projector.unique()) == projector.numel()


def test_an_adapter_of_a_4_bit_base_answers_alike_in_peft(tmp_path, naming):
    train(tmp_path / "out", **naming | dict(max_steps=60), lora_r=8, load_in_4bit=True)
    base = load_in_4bit(
        naming["model"],
        kind=transformers.AutoModelForImageTextToText,
        llm_int8_skip_modules=["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    )
    rows = naming_rows(tmp_path, 3, seed=1)
    processor = AutoProcessor.from_pretrained(tmp_path / "out")
    theirs = answers_of(PeftModel.from_pretrained(base, tmp_path / "out"), processor, rows)
    assert theirs == ask(tmp_path / "out", rows, tmp_path, load_in_4bit=True)
    assert [text.strip() for text in theirs] == COLOURS


def test_a_rate_for_what_is_not_trained_gets_a_warning(tmp_path, naming):
    adapter = oracle.make_adapter(
        tmp_path / "adapter", naming["model"], target_modules=LANGUAGE_BLOCKS
    )
    rates = dict(mm_projector_lr=1e-3, vision_tower_lr=1e-3)
    log = hone("check", **naming | rates, adapter_name_or_path=adapter).stderr
    assert all(f"{key} has no effect: the adapter does not train" in log for key in rates)


@pytest.mark.parametrize("tower", ["clip", "siglip"])
def test_a_language_model_and_a_tower_become_a_llava_in_two_stages(tmp_path, naming, tower):
    tokenizer = llava.make_tokenizer(special=("<pad>", "<|im_start|>", "<|im_end|>", "<s>", "</s>"))
    language = make_model(tmp_path / "language", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(language)
    llava.make_tower(tmp_path / "tower", tower)

    first, second = tmp_path / "first", tmp_path / "second"
    keys = naming | dict(model=language, vision_tower=tmp_path / "tower", chat_template="chatml")
    assert "vision_tower" in refusal("check", **keys, lora_r=4)
    train(first, **keys, freeze_language_model=True)
    text = [{"input_ids": [5, 9, 200, 7], "labels": [5, 9, 200, 7]}]
    torch.testing.assert_close(
        oracle.logits(oracle.load(first), text)[:, : len(tokenizer)],
        oracle.logits(oracle.load(language), text),
    )

    train(second, **naming | dict(model=first, max_steps=60))
    rows = naming_rows(tmp_path, 3, seed=1)
    assert (
        answers_of(oracle.load(second), AutoProcessor.from_pretrained(second), rows)
        == ask(second, rows, tmp_path)
        == COLOURS
    )


def test_images_are_decoded_ahead_or_cached_within_a_bound_and_nothing_changes(cluster, naming):
    features = 9 * 16 * 4
    outcomes = []
    for size, hits in [(1, 0), (5 * features, 5), (100 * features, 24)]:
        worker = cluster.start_worker(feature_cache=size)
        name = cluster.submit(**naming)
        outcomes.append(outcome_of(cluster, name))
        counts = f"of 48 images, {48 - hits} were decoded ahead and {hits} had their features"
        assert counts in cluster.hone("logs", name).stdout
        worker.terminate()
        worker.wait()
    assert outcomes[0] == outcomes[1] == outcomes[2]


@pytest.mark.parametrize(
    "keys",
    [dict(lora_r=4, lora_dropout=0.1), dict(freeze_vision_tower=False, dtype="fp16")],
    ids=str,
)
def test_a_resumed_job_ends_with_the_same_bytes(tmp_path, naming, keys):
    keys = naming | keys | dict(save_strategy="steps", save_steps=5)
    train(tmp_path / "whole", **keys)
    train(tmp_path / "resumed", **keys, resume_from_checkpoint=tmp_path / "whole" / "checkpoint-5")
    [weights] = (tmp_path / "whole").glob("*.safetensors")
    assert weights.read_bytes() == (tmp_path / "resumed" / weights.name).read_bytes()


def test_format_2_keeps_the_projectors_own_count_of_updates(tmp_path, models):
    rows = token_rows(tmp_path, models["llava"], [1, 0, 0, 1, 0, 1])
    keys = dict(model=models["llava"], train_file=write_rows(tmp_path / "rows.jsonl", rows))
    keys |= dict(max_steps=6, per_device_train_batch_size=1, save_steps=4, kernels="plain")
    keys |= dict(train_sampling_strategy="sequential", learning_rate=1e-2)
    train(tmp_path / "whole", **keys)
    state = tmp_path / "whole" / "checkpoint-4" / "resume_state.json"
    updater = json.loads(state.read_text())["updater"]
    assert updater.pop("missed_updates") == {"projector": "2"}
    edit_json(state, format_version=2, updater=updater | {"image_updates": 2})
    samples.reseal(state.parent)

    train(tmp_path / "resumed", **keys, resume_from_checkpoint=state.parent)
    whole, resumed = (tmp_path / run / "model.safetensors" for run in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


@pytest.mark.parametrize(
    "keys",
    [
        dict(lora_r=8),
        dict(freeze_vision_tower=False),
        dict(freeze_vision_tower=False, gradient_checkpointing=True),
        dict(freeze_language_model=True, dtype="bf16"),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_memory_plan_covers_the_tower(tmp_path, service, naming, kind, keys):
    tower = dict(hidden_size=128, intermediate_size=512, num_hidden_layers=6)
    model = make_llava(
        tmp_path / "model", kind, vision=tower, text=dict(hidden_size=64, intermediate_size=128)
    )
    keys = (
        naming
        | keys
        | dict(model=model, max_steps=2, per_device_train_batch_size=12, backend="cpu")
    )
    assert_plan_meets_peak(service, **keys)


def test_the_original_format_is_refused_with_its_twin(tmp_path, naming):
    model = make_model(tmp_path / "model")
    edit_json(
        model / "config.json",
        model_type="llava",
        mm_vision_tower="openai/clip-vit-large-patch14-336",
        hidden_size=5120,
    )
    assert "llava-hf/llava-1.5-13b-hf" in refusal("check", **naming | dict(model=model))
