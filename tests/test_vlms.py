"""Qwen-VL, Qwen3.5, Gemma and SmolVLM with images, against transformers and PEFT."""

import json
import math
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import trl
from PIL import Image
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support import oracle, vlms
from support.llava import QUESTION, naming_rows
from support.models import edit_json
from support.parity import compare, compare_dpo, train_warm, typed, warm_cluster
from support.programs import (
    BIN,
    assert_plan_meets_peak,
    column,
    generate,
    hone,
    refusal,
    train,
    write_rows,
)
from support.vlms import CONFIGS, asking, chat_rows, each_vlm, make_vlm

# The images of each row. In fours, the third step has none.
COUNTS = [1, 2, 0, 1, 1, 1, 3, 1, 0, 0, 0, 0, 1, 0]
MAIN = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "idefics3"]


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    made = {}

    def get(family, trains_tower=False):
        """A clamp's gradient jumps, so rounding takes a trained tower with any elsewhere."""
        vision = dict(use_clipped_linears=False) if trains_tower and family == "gemma4" else {}
        key = family, bool(vision)
        if key not in made:
            made[key] = make_vlm(tmp_path_factory.mktemp(family), family, vision=vision)
        return made[key]

    return get


@pytest.fixture(scope="module")
def naming(tmp_path_factory):
    folder = tmp_path_factory.mktemp("naming")
    return dict(
        train_file=write_rows(folder / "train.jsonl", naming_rows(folder, 24)),
        per_device_train_batch_size=6,
        learning_rate=1e-2,
        max_steps=8,
        save_strategy="no",
    )


def compare_on_pictures(folder, model, adapter=None, **only_hone):
    rows, held_out = chat_rows(folder, model, COUNTS), chat_rows(folder, model, [1, 0, 2], seed=1)
    # Trainer takes the norms of Qwen2.5-VL's tower for weights to decay.
    decay = 0.0 if "qwen2_5_vl" in (model / "config.json").read_text() else 0.1
    compare(folder, model, adapter, rows, held_out, only_hone, weight_decay=decay)


@each_vlm(*MAIN, "gemma4_unified")
def test_every_step_follows_trainer_with_the_tower_trained(tmp_path, vlm, family):
    rates = dict(vision_tower_lr=5e-4, mm_projector_lr=1e-3)
    compare_on_pictures(tmp_path, vlm(family, True), freeze_vision_tower=False, **rates)


@each_vlm("qwen3_vl", "gemma4")
def test_a_frozen_tower_and_recomputed_blocks_follow_trainer(tmp_path, vlm, family):
    compare_on_pictures(tmp_path, vlm(family), gradient_checkpointing=True, max_tokens_per_pass=100)


@each_vlm("gemma3")
def test_the_plain_kernels_follow_trainer(tmp_path, vlm, family):
    keys = dict(kernels="plain", share_prefixes=False, gradient_checkpointing=True)
    compare_on_pictures(tmp_path, vlm(family, True), freeze_vision_tower=False, **keys)


@each_vlm("qwen2_5_vl")
@pytest.mark.parametrize("freezes_tower", [True, pytest.param(False, marks=pytest.mark.long)])
def test_hones_adapter_loads_in_peft_and_goes_on_as_there(
    tmp_path, vlm, naming, family, freezes_tower
):
    model, adapter = vlm(family, not freezes_tower), tmp_path / "adapter"
    train_warm(
        adapter,
        model=model,
        **naming | dict(max_steps=1),
        lora_r=4,
        freeze_vision_tower=freezes_tower,
    )
    names = load_file(adapter / "adapter_model.safetensors")
    assert {oracle.part_of(name) for name in names if "lora_" in name} == {"language"}
    whole = {oracle.part_of(name) for name in names if "lora_" not in name}
    assert whole == {"projector"} | (set() if freezes_tower else {"tower"})
    compare_on_pictures(tmp_path, model, adapter, freeze_vision_tower=freezes_tower)

    hone(
        "export",
        model=model,
        adapter_name_or_path=adapter,
        format="merged",
        output=tmp_path / "merged",
    )
    rows = chat_rows(tmp_path, model, [1, 2])
    merged, apart = (
        oracle.logits(each, rows)
        for each in (oracle.load(tmp_path / "merged"), oracle.load(model, adapter))
    )
    torch.testing.assert_close(merged, apart, atol=1e-4, rtol=1e-4)


@each_vlm(*MAIN)
def test_answers_are_those_of_transformers(tmp_path, vlm, family):
    model = vlm(family)
    rows = typed(chat_rows(tmp_path, model, [1, 0, 2, 1]))
    # These two share the first one's image, and one of them also its question.
    rows += [rows[0], dict(rows[0], messages=[asking(rows[0]["images"], "And?")])]
    reference = oracle.load(model).eval()
    wanted = []
    for row in rows:
        inputs = vlms.inputs_for(
            model, row["messages"][:1], row["images"], add_generation_prompt=True
        )
        tokens = reference.generate(
            **inputs, max_new_tokens=8, do_sample=False, eos_token_id=vlms.END
        )
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        wanted.append(vlms.processor_of(model).decode(answer[answer != vlms.END]))
    questions = write_rows(
        tmp_path / "questions.jsonl", [row | {"messages": row["messages"][:1]} for row in rows]
    )
    # Passes of 7 tokens would end within every image.
    for keys in [{}, dict(max_tokens_per_pass=7)]:
        answers = generate(model=model, messages=questions, max_new_tokens=8, **keys)
        assert [answer["text"] for answer in answers] == wanted


@each_vlm("qwen3_vl", "gemma3")
def test_dpo_follows_its_formula_on_transformers_scores(tmp_path, vlm, family):
    model = vlm(family)
    asked = typed(chat_rows(tmp_path, model, [1, 2, 0, 1]))
    sides = [
        [vlms.as_row(model, row["messages"][0], answer, row["images"]) for row in asked]
        for answer in ("red", "blue green")
    ]
    pairs = [
        dict(
            prompt=row["messages"][:1],
            images=row["images"],
            chosen=good["messages"][1:],
            rejected=bad["messages"][1:],
        )
        for row, good, bad in zip(asked, *map(typed, sides), strict=True)
    ]
    compare_dpo(tmp_path, model, pairs, *sides)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        pytest.param(family, keys, marks=[] if (family, index) in in_ci else pytest.mark.long)
        for in_ci in [{("qwen2_5_vl", 0), ("gemma4", 1), ("idefics3", 2), ("qwen3_vl", 3)}]
        for family in CONFIGS
        for index, keys in enumerate(
            [
                dict(dtype="bf16", lora_r=8, load_in_4bit=True),
                dict(dtype="bf16", freeze_vision_tower=False, vision_tower_lr=1e-3),
                dict(dtype="fp16", lora_r=8),
                dict(dtype="fp8"),
            ]
        )
    ],
    ids=str,
)
def test_each_precision_and_method_learns_from_the_image(tmp_path, vlm, naming, family, keys):
    held_out = naming_rows(tmp_path, 9, seed=1)
    swapped = [
        row | {"image": other["image"]}
        for row, other in zip(held_out, held_out[1:] + held_out[:1], strict=True)
    ]
    state = train_warm(
        tmp_path / "out",
        model=vlm(family),
        **naming | keys | dict(max_steps=60),
        validation_file=write_rows(tmp_path / "right.jsonl", held_out),
        test_file=write_rows(tmp_path / "swapped.jsonl", swapped),
    )
    assert all(map(math.isfinite, column(state, "loss")))
    with_swapped = json.loads((tmp_path / "out" / "predict_results.json").read_text())[
        "predict_loss"
    ]
    assert column(state, "eval_loss")[-1] < with_swapped - 0.3


@each_vlm("gemma4")
def test_a_resumed_job_ends_with_the_same_bytes(tmp_path, vlm, naming, family):
    keys = naming | dict(
        model=vlm(family), save_strategy="steps", save_steps=5, lora_r=4, lora_dropout=0.1
    )
    train(tmp_path / "whole", **keys)
    train(tmp_path / "resumed", **keys, resume_from_checkpoint=tmp_path / "whole" / "checkpoint-5")
    whole, resumed = (tmp_path / run / "adapter_model.safetensors" for run in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


@pytest.mark.parametrize(
    ("family", "keys", "settings"),
    [
        ("qwen3_vl", dict(max_pixels=200), dict(size=dict(shortest_edge=200, longest_edge=200))),
        (
            "qwen2_5_vl",
            dict(min_pixels=2000),
            dict(size=dict(shortest_edge=2000, longest_edge=2304)),
        ),
        ("gemma4", dict(max_soft_tokens=140), dict(max_soft_tokens=140)),
        ("idefics3", dict(image_longest_edge=70), dict(size=dict(longest_edge=70))),
        ("idefics3", dict(do_image_splitting=False), dict(do_image_splitting=False)),
    ],
    ids=str,
)
def test_a_budget_of_pixels_holds_in_training_and_in_the_result(
    tmp_path, vlm, family, keys, settings
):
    model, out = vlm(family), tmp_path / "out"
    rows = write_rows(tmp_path / "rows.jsonl", typed(chat_rows(tmp_path, model, [1, 2, 1])))
    state = train_warm(
        out,
        model=model,
        train_file=rows,
        validation_file=rows,
        max_steps=1,
        save_strategy="no",
        **keys,
    )
    assert json.loads((out / "preprocessor_config.json").read_text()).items() >= settings.items()
    as_saved = chat_rows(tmp_path, out, [1, 2, 1])
    resized = shutil.copytree(model, tmp_path / "resized")
    shutil.copy(out / "preprocessor_config.json", resized)
    asked = dict(messages=rows, max_new_tokens=8)
    assert generate(model=model, **asked, **keys) == generate(model=resized, **asked)
    assert column(state, "eval_loss")[-1] == approx(
        oracle.loss(oracle.load(out), as_saved), rel=1e-5
    )
    assert as_saved[1]["input_ids"] != chat_rows(tmp_path, model, [1, 2])[1]["input_ids"]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4", "idefics3"])
def test_any_size_gives_the_processors_pixels(tmp_path, vlm, family):
    """Some sides are halves of a token's, which round to the even count."""
    rng = random.Random(0)
    sizes = [(20, 28), (12, 36), (300, 4), (5, 290), (1, 1), (24, 24), (40, 40), (41, 17)]
    processor = vlms.processor_of(vlm(family)).image_processor
    for size in sizes + [(rng.randrange(2, 200), rng.randrange(2, 200)) for _ in range(25)]:
        if family == "gemma4" and max(size) > 10 * min(size):
            continue
        image = Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
        image.save(tmp_path / "image.png")
        command = [BIN.parent / "tests" / "tiles", vlm(family), tmp_path / "image.png"]
        ours = torch.tensor(list(subprocess.run(command, capture_output=True, check=True).stdout))
        theirs = processor([image], do_rescale=False, do_normalize=False, return_tensors="pt")
        assert ours.equal(vlms.as_pixels(theirs).flatten().long()), size


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2_5_vl", dict(freeze_vision_tower=False)),
        ("qwen3_vl", dict(lora_r=8)),
        ("gemma3", dict(freeze_vision_tower=False, gradient_checkpointing=True)),
        ("gemma4", dict(freeze_vision_tower=False)),
        ("idefics3", dict(lora_r=8, dtype="bf16")),
    ],
    ids=str,
)
def test_the_memory_plan_covers_the_tower(tmp_path, service, naming, family, keys):
    tower = dict(hidden_size=128, intermediate_size=512) | (
        dict(head_dim=64) if family == "gemma4" else {}
    )
    keys = (
        naming
        | keys
        | dict(model=make_vlm(tmp_path, family, vision=tower), max_steps=2, backend="cpu")
    )
    assert_plan_meets_peak(service, **keys)


@pytest.mark.parametrize(
    ("family", "template", "special"),
    [
        ("qwen2_5_vl", "qwen2_5_vl", ["<|im_start|>", "<|im_end|>"]),
        ("qwen3_vl", "qwen3_vl", ["<|im_start|>", "<|im_end|>"]),
        ("qwen3_5", "qwen3_5_nothink", ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]),
        ("gemma3", "gemma3", ["<start_of_turn>", "<end_of_turn>"]),
        ("gemma4", "gemma4", ["<|turn>", "<turn|>"]),
        ("idefics3", "idefics3", []),
    ],
)
def test_published_templates_give_the_processors_tokens(
    tmp_path, examples_of, family, template, special
):
    model = make_vlm(tmp_path / "model", family)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(special, special_tokens=True)
    source = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    tokenizer.chat_template = source.replace("<start_of_image>", "<|image>")
    tokenizer.save_pretrained(model)
    paths = [row["image"] for row in naming_rows(tmp_path, 3)]
    told = {"role": "assistant", "content": [{"type": "text", "text": "red"}]}
    messages = [asking(paths[:2]), told, asking(paths[2:], "And this?"), told]
    wanted = vlms.inputs_for(model, messages, paths)["input_ids"][0].tolist()
    turns = ["<image>\nWhat colour is it?<image>", "red", "<image>And this?", "red"]
    marked = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(turns)]
    for row in (dict(messages=messages, images=paths), dict(conversations=marked, image=paths)):
        ours = examples_of(model, [row])[-1]["input_ids"]
        # What follows the last end of a turn teaches nothing.
        assert ours == wanted[: len(ours)] and len(ours) >= len(wanted) - 1


def test_qwen2_5_vl_is_read_and_written_as_it_was_published(tmp_path):
    model = make_vlm(tmp_path / "model", "qwen2_5_vl")
    config = json.loads((model / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= dict(
        rope_theta=rope["rope_theta"],
        rope_scaling=dict(type="mrope", mrope_section=rope["mrope_section"]),
    )
    (model / "config.json").write_text(json.dumps(text | config))
    edit_json(model / "preprocessor_config.json", size=None, min_pixels=256, max_pixels=2304)
    compare_on_pictures(tmp_path, model)
    names = set(load_file(tmp_path / "result" / "model.safetensors"))
    assert {"visual.merger.ln_q.weight", "model.layers.0.mlp.up_proj.weight"} <= names


def test_a_job_without_images_leaves_the_tower_out(tmp_path, vlm):
    rows = [dict(prompt="What is <image> in SVG?", completion="An element.")] * 4
    keys = dict(
        model=vlm("qwen3_vl"), train_file=write_rows(tmp_path / "rows.jsonl", rows), lora_r=4
    )
    log = hone("run", **keys, max_steps=1, max_pixels=4000, output_dir=tmp_path / "out")
    assert "no row has an image" in log.stdout + log.stderr
    assert not json.loads((tmp_path / "out" / "adapter_config.json").read_text())["modules_to_save"]


def test_a_row_may_have_the_models_own_mark_or_speak_of_hones(tmp_path, vlm, examples_of):
    model, [row] = vlm("qwen3_vl"), naming_rows(tmp_path, 1)
    own = "<|vision_start|><|image_pad|><|vision_end|>"
    told = {"role": "assistant", "content": "Use <image>."}
    rows = [
        dict(
            image=row["image"],
            messages=[{"role": "user", "content": own + QUESTION}, told | {"content": "red"}],
        ),
        dict(image=row["image"], messages=[asking([row["image"]]), told]),
        dict(image="None", prompt="<image>Lost?", completion="Yes."),
    ]
    first, second, _ = examples_of(model, rows)
    for ours, answer in [(first, "red"), (second, told["content"])]:
        assert (
            ours["input_ids"]
            == vlms.as_row(model, asking([row["image"]]), answer, [row["image"]])["input_ids"]
        )
    assert re.search(
        r"read as text in 1 row without an image; the first is .*line 3", examples_of.log
    )


def test_images_that_were_missing_are_found_by_the_next_job(tmp_path, vlm):
    [row] = naming_rows(tmp_path, 1)
    Path(row["image"]).rename(tmp_path / "away")
    rows = write_rows(tmp_path / "rows.jsonl", [row, dict(prompt="Hi", completion="Ho")])
    keys = dict(model=vlm("qwen3_vl"), train_file=rows, skip_invalid_rows=True, max_steps=1)
    cluster = warm_cluster()
    for images in (0, 1):
        job = cluster.submit(**keys)
        cluster.hone("wait", job)
        assert ("of 1 image" in cluster.hone("logs", job).stdout) == bool(images)
        shutil.copy(tmp_path / "away", row["image"])


def test_bounds_that_clip_nothing_are_saved_as_they_are(tmp_path, naming):
    model = make_vlm(tmp_path / "model", "gemma4")
    weights = load_file(model / "model.safetensors")
    name = next(name for name in weights if name.endswith("input_max"))
    save_file(weights | {name: torch.tensor(math.inf)}, model / "model.safetensors")
    train_warm(tmp_path / "out", model=model, **naming | dict(max_steps=1))
    assert load_file(tmp_path / "out" / "model.safetensors")[name] == math.inf


def test_an_image_that_comes_again_within_an_epoch_is_read_once(tmp_path, vlm):
    rows = naming_rows(tmp_path, 4)
    file = write_rows(tmp_path / "rows.jsonl", rows + rows[:3] + rows[:1])
    keys = dict(per_device_train_batch_size=1, num_train_epochs=1, save_strategy="no")
    log = hone("run", model=vlm("qwen3_vl"), train_file=file, output_dir=tmp_path / "out", **keys)
    assert "and 4 had their features" in log.stdout + log.stderr


def test_what_does_not_fit_the_model_is_refused_by_its_row_or_key(tmp_path, vlm):
    good = naming_rows(tmp_path, 2)
    Path(good[1]["image"]).write_bytes(Path(good[1]["image"]).read_bytes()[:60])
    Image.new("RGB", (402, 2)).save(tmp_path / "thin.png")
    two_marks = dict(image=good[0]["image"], prompt="<image><image>?", completion="red")
    rows = write_rows(tmp_path / "rows.jsonl", [*good, good[0] | {"image": "thin.png"}, two_marks])
    message = refusal("check", model=vlm("qwen3_vl"), train_file=rows)
    assert "rows.jsonl, line 2" in message and "rows.jsonl, line 1" not in message
    assert "rows.jsonl, line 3" in message and "more than 200 times" in message

    rows = write_rows(tmp_path / "rows.jsonl", [two_marks])
    for family in ("qwen3_vl", "gemma3", "idefics3"):
        assert "2 <image> placeholders and 1 image" in refusal(
            "check", model=vlm(family), train_file=rows
        )
    keys = dict(train_file=write_rows(tmp_path / "rows.jsonl", good[:1]))
    for family, changes, cause in [
        ("idefics3", dict(max_length=30), "max_length 30 falls within"),
        ("idefics3", dict(max_pixels=1000), "max_pixels is for Qwen"),
        ("gemma4", dict(max_soft_tokens=100), "max_soft_tokens must be one of 70"),
        ("gemma3", dict(image_aspect_ratio="pad"), "image_aspect_ratio"),
        ("qwen3_vl", dict(truncation_mode="keep_end"), "would cut through images"),
        ("qwen3_vl", dict(connector_depth=2), "only a Cambrian"),
    ]:
        assert cause in refusal("check", model=vlm(family), **keys, **changes)
