"""Cambrian-1, against a twin in PyTorch."""

import itertools
import json
import math
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file

import hone as package
from support import cambrian, oracle
from support.cambrian import AREAS, SHAPE, chat_rows, make_published, make_towers
from support.hub import COMMIT, REPOSITORY, Hub
from support.llava import naming_rows, save_disturbed
from support.models import edit_json
from support.parity import compare, compare_dpo, train_warm, typed
from support.programs import (
    assert_plan_meets_peak,
    column,
    generate,
    hone,
    read_state,
    refusal,
    train,
    write_rows,
)

# The images of each row. In fours, the third step has none.
COUNTS = [1, 2, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 0]
# The flags of the original's two scripts, with a tiny model's sizes.
BOTH_STAGES = """
    --version chatml_direct --vision_tower_aux_token_len_list '[9, 9, 36, 81]' --image_token_len 9
    --num_query_group 1 --query_num_list '[9]' --connector_depth 2 --image_position 91
    --vision_hidden_size 32 --connector_only False --num_of_vision_sampler_layers 2
    --start_of_vision_sampler_layers 0 --stride_of_vision_sampler_layers 2 --mm_projector_type sva
    --mm_vision_select_layer -2 --mm_use_im_start_end False --mm_use_im_patch_token False
    --image_aspect_ratio pad --bf16 False --num_train_epochs 1 --per_device_train_batch_size 8
    --per_device_eval_batch_size 4 --gradient_accumulation_steps 1 --evaluation_strategy "no"
    --save_strategy "steps" --save_steps 1000 --save_total_limit 1 --weight_decay 0.
    --lr_scheduler_type "cosine" --logging_steps 1 --tf32 False --model_max_length 2048
    --gradient_checkpointing True --dataloader_num_workers 4 --lazy_preprocess True
    --report_to wandb --run_name cambrian --fsdp "full_shard"
"""
FIRST_STAGE = """
    --mm_vision_sampler_lr 1e-4 --tune_mm_mlp_adapter True --learning_rate 1e-3 --warmup_ratio 0.06
"""
SECOND_STAGE = """
    --unfreeze_mm_vision_tower False --group_by_modality_length True --learning_rate 4e-5
    --warmup_ratio 0.03
"""
FSDP_CONFIG = {
    "fsdp_transformer_layer_cls_to_wrap": ["LlamaDecoderLayer", "VisionTokenSampler"],
    "xla": True,
    "xla_fsdp_settings": {"compute_dtype": "bfloat16"},
    "xla_fsdp_grad_ckpt": True,
}


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    return make_towers(tmp_path_factory.mktemp("towers"))


@pytest.fixture(scope="module")
def published(tmp_path_factory, towers):
    return make_published(tmp_path_factory.mktemp("cambrian"), towers)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_disturbed(transformers.LlamaForCausalLM(transformers.LlamaConfig(**cambrian.TEXT)), folder)
    cambrian.save_tokenizer(folder)
    return folder


def compare_on_pictures(folder, model, adapter=None, counts=COUNTS, **only_hone):
    rows, held_out = chat_rows(folder, model, counts), chat_rows(folder, model, [1, 0, 2], seed=1)
    compare(folder, model, adapter, rows, held_out, only_hone)


def test_the_connector_alone_follows_the_twin(tmp_path, published):
    keys = dict(freeze_language_model=True, mm_vision_sampler_lr=1e-3)
    compare_on_pictures(tmp_path, published, counts=7 * [1, 2], **keys)
    before, after = (
        oracle.load(folder).state_dict() for folder in (published, tmp_path / "result")
    )
    changed = {oracle.part_of(name) for name in before if not before[name].equal(after[name])}
    assert changed == {"projector", "aggregator"}


@pytest.mark.parametrize(
    "keys",
    [
        dict(gradient_checkpointing=True),
        dict(num_processes=2, zero_stage=3),
        pytest.param(dict(num_processes=2, zero_stage=0), marks=pytest.mark.long),
        pytest.param(dict(num_processes=2, zero_stage=1), marks=pytest.mark.long),
        pytest.param(
            dict(num_processes=2, zero_stage=2, gradient_checkpointing=True), marks=pytest.mark.long
        ),
        pytest.param(dict(kernels="plain", max_tokens_per_pass=1), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_every_part_follows_the_twin_at_its_own_rate(tmp_path, published, keys):
    rates = dict(mm_projector_lr=2e-3, mm_vision_sampler_lr=1e-3, vision_tower_lr=5e-4)
    batch = dict(per_device_train_batch_size=4 // keys.get("num_processes", 1))
    compare_on_pictures(tmp_path, published, freeze_vision_tower=False, **rates, **batch, **keys)


def test_an_adapter_holds_the_connector_and_goes_on_as_in_peft(tmp_path, published):
    rows = write_rows(tmp_path / "rows.jsonl", typed(chat_rows(tmp_path, published, [1, 1])))
    train_warm(
        tmp_path / "adapter",
        model=published,
        train_file=rows,
        max_steps=1,
        lora_r=4,
        save_strategy="no",
    )
    names = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert {oracle.part_of(name) for name in names if "lora_" in name} == {"language"}
    assert {oracle.part_of(name) for name in names if "lora_" not in name} == {
        "projector",
        "aggregator",
    }
    compare_on_pictures(tmp_path, published, tmp_path / "adapter")


def test_answers_are_those_of_the_twin(tmp_path, towers, published):
    rows = chat_rows(tmp_path, published, [1, 0, 2])
    twin, tokenizer = (
        oracle.load(published).eval(),
        transformers.PreTrainedTokenizerFast.from_pretrained(published),
    )
    wanted = []
    for row in rows:
        ids = cambrian.prompt_ids(published, row["pictures"])
        asked = len(ids)
        while len(ids) < asked + 6 and ids[-1] != cambrian.END:
            ids.append(
                twin(torch.tensor([ids]), pictures=row["pictures"]).logits[0, -1].argmax().item()
            )
        wanted.append(tokenizer.decode(ids[asked:], skip_special_tokens=True))
    questions = [row | {"conversations": row["conversations"][:2]} for row in typed(rows)]
    file = write_rows(tmp_path / "questions.jsonl", questions)
    keys = dict(max_new_tokens=6, max_tokens_per_pass=5, vision_tower_aux_list=towers)
    answers = generate(model=published, messages=file, **keys)
    assert [answer["text"] for answer in answers] == wanted


def test_the_flags_of_the_originals_scripts_run_both_stages(
    tmp_path, towers, language_model, published
):
    (tmp_path / "pictures").mkdir()
    rows = typed(chat_rows(tmp_path / "pictures", published, 12 * [1, 0]))
    rows = [
        row | {"image": row["image"].rpartition("/")[2] if "image" in row else None} for row in rows
    ]
    (tmp_path / "fsdp_config.json").write_text(json.dumps(FSDP_CONFIG))
    both = [
        *shlex.split(BOTH_STAGES),
        *("--model_name_or_path", language_model, "--vision_tower_aux_list", json.dumps(towers)),
        *(
            "--data_path",
            write_rows(tmp_path / "rows.jsonl", rows),
            "--image_folder",
            tmp_path / "pictures",
        ),
        *("--fsdp_config", tmp_path / "fsdp_config.json"),
    ]
    first, second = tmp_path / "first", tmp_path / "second"
    hone("run", *both, *FIRST_STAGE.split(), "--output_dir", first)
    after_first = load_file(first / "model.safetensors")
    language = load_file(language_model / "model.safetensors")
    assert all(after_first[name].equal(language[name]) for name in language)
    in_published = set(load_file(published / "model.safetensors"))
    assert {name for name in after_first if "aux_list" not in name} == in_published

    place = chat_rows(tmp_path, published, [1])[0]["input_ids"].index(cambrian.IMAGE)
    assert json.loads((first / "config.json").read_text())["image_position"] == place

    # The original's first stage leaves only this file.
    connector = {
        name: value
        for name, value in after_first.items()
        if name in in_published and name not in language
    }
    torch.save(connector, tmp_path / "mm_projector.bin")
    results = []
    for source in (first, tmp_path):
        flags = ["--pretrain_mm_mlp_adapter", source / "mm_projector.bin", "--overwrite_output_dir"]
        hone("run", *both, *SECOND_STAGE.split(), *flags, "--output_dir", second)
        results.append((second / "model.safetensors").read_bytes())
    assert results[0] == results[1]
    after_second = oracle.load(second).state_dict()
    assert all(after_second[name].allclose(after_first[name], atol=1e-3) for name in after_first)
    changed = {
        oracle.part_of(name)
        for name in after_first
        if not after_first[name].equal(after_second[name])
    }
    assert changed == {"projector", "aggregator", "language"}

    flags = ["--pretrain_mm_mlp_adapter", first, "--connector_depth", "1"]
    assert "also has model.vision_sampler_0.layers.1" in refusal("check", *both, *flags)


def test_steps_are_grouped_by_modality(tmp_path, published):
    rows = write_rows(
        tmp_path / "rows.jsonl", typed(chat_rows(tmp_path, published, 9 * [1, 0] + 4 * [1]))
    )
    keys = dict(
        model=published,
        train_file=rows,
        freeze_language_model=True,
        num_train_epochs=2,
        save_strategy="no",
    )
    state = train_warm(
        tmp_path / "out",
        **keys,
        per_device_train_batch_size=4,
        group_by_modality_length=True,
        logging_steps=1,
    )
    # Only a step with an image has a gradient. An epoch ends with what is left of both kinds.
    has_image = [norm > 0 for norm in column(state, "grad_norm")]
    for epoch in (has_image[:6], has_image[6:]):
        assert sorted(epoch[:5]) == [False, False, True, True, True] and epoch[5]
    assert has_image[:6] != has_image[6:]


@pytest.mark.parametrize(
    "keys",
    [
        dict(dtype="bf16", lora_r=8, load_in_4bit=True),
        pytest.param(dict(dtype="fp16", freeze_vision_tower=False), marks=pytest.mark.long),
        pytest.param(dict(dtype="fp8"), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_each_precision_learns_from_the_image_and_resumes_exactly(tmp_path, published, keys):
    def with_system(rows):
        return [row | {"system": "Look."} for row in rows]

    held_out = with_system(naming_rows(tmp_path, 9, seed=1))
    swapped = [
        row | {"image": other["image"]}
        for row, other in zip(held_out, held_out[1:] + held_out[:1], strict=True)
    ]
    keys = keys | dict(
        model=published,
        train_file=write_rows(tmp_path / "rows.jsonl", with_system(naming_rows(tmp_path, 24))),
        validation_file=write_rows(tmp_path / "right.jsonl", held_out),
        test_file=write_rows(tmp_path / "swapped.jsonl", swapped),
        per_device_train_batch_size=6,
        learning_rate=5e-3,
        max_steps=60,
        save_steps=55,
    )
    state = train(tmp_path / "whole", **keys)
    assert all(map(math.isfinite, column(state, "loss")))
    with_swapped = json.loads((tmp_path / "whole" / "predict_results.json").read_text())[
        "predict_loss"
    ]
    assert column(state, "eval_loss")[-1] < with_swapped - 0.3
    train(tmp_path / "resumed", **keys, resume_from_checkpoint=tmp_path / "whole" / "checkpoint-55")
    [weights] = (tmp_path / "whole").glob("*.safetensors")
    assert weights.read_bytes() == (tmp_path / "resumed" / weights.name).read_bytes()


def test_dpo_follows_its_formula_on_the_twins_scores(tmp_path, published):
    chosen = chat_rows(tmp_path, published, [1, 2, 0])
    grey = [
        *transformers.PreTrainedTokenizerFast.from_pretrained(published).encode("grey"),
        cambrian.END,
    ]
    rejected, pairs = [], []
    for row in chosen:
        asked = cambrian.prompt_ids(published, row["pictures"])
        rejected.append(row | dict(input_ids=asked + grey, labels=[-100] * len(asked) + grey))
        system, question, answer = (turn["value"] for turn in row["typed"]["conversations"])
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        pairs.append(dict(images=row["pictures"], prompt=prompt, chosen=answer, rejected="grey"))
    compare_dpo(tmp_path, published, pairs, chosen, rejected)


@pytest.mark.parametrize(
    "keys",
    [
        dict(freeze_language_model=True),
        dict(freeze_vision_tower=False, gradient_checkpointing=True),
    ],
    ids=str,
)
def test_the_memory_plan_covers_the_aggregator(tmp_path, service, towers, keys):
    model = make_published(tmp_path / "model", towers, vision_hidden_size=128)
    rows = [row | {"system": "Look."} for row in naming_rows(tmp_path, 24)]
    keys = keys | dict(
        model=model,
        vision_tower_aux_list=towers,
        train_file=write_rows(tmp_path / "rows.jsonl", rows),
    )
    assert_plan_meets_peak(
        service, **keys, max_steps=2, per_device_train_batch_size=12, backend="cpu"
    )


def test_a_tower_from_the_hub_is_pinned_and_stays_out_of_the_result(tmp_path, towers, published):
    hub = Hub(Path(towers[2]))
    env = dict(HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "home"), HF_HUB_CACHE="", no_proxy="*")
    model = make_published(
        tmp_path / "model", towers, [*towers[:2], f"{REPOSITORY}-res32", towers[3]]
    )
    rows = chat_rows(tmp_path, model, [1, 2])
    file = write_rows(tmp_path / "rows.jsonl", typed(rows))
    out = tmp_path / "out"
    hone(
        "run",
        model=model,
        train_file=file,
        validation_file=file,
        max_steps=1,
        output_dir=out,
        env=env,
    )
    stored = {
        name.split(".")[2] for name in load_file(out / "model.safetensors") if "aux_list" in name
    }
    assert stored == {"0", "1", "3"}
    config = json.loads((out / "config.json").read_text())
    assert config["mm_vision_tower_aux_configs"][2]["commit"] == COMMIT
    assert generate(model=out, messages=file, max_new_tokens=1, env=env)
    hub.shutdown()

    # At 32 pixels, its table of positions is scaled.
    edit_json(out / "config.json", mm_vision_tower_aux_list=towers)
    twin = oracle.load(out)
    twin.model.vision_tower_aux_list[2].size = 32
    assert column(read_state(out), "eval_loss")[-1] == approx(oracle.loss(twin, rows), rel=1e-5)


def test_python_uploads_the_towers_and_a_job_gives_the_connector(
    tmp_path, service, towers, language_model
):
    keys = SHAPE | dict(model=language_model, version="v1", max_steps=1)
    keys |= dict(
        vision_tower_aux_token_len_list=AREAS, train_file=naming_rows(tmp_path, 2), logging_steps=1
    )
    keys["vision_tower_aux_list"] = [Path(name) for name in towers]
    with package.Client(service.address, credentials=service.credentials("admin")) as client:
        first = client.submit(**keys, tune_mm_mlp_adapter=True, learning_rate=1e-2).wait()
        apart = client.submit(**keys, pretrain_mm_mlp_adapter=f"job:{first.id}").wait()
        whole = client.submit(**keys | dict(model=f"job:{first.id}")).wait()
    before, one, other = (
        service.events(job.id, "metrics")[0]["loss"] for job in (first, apart, whole)
    )
    assert one == other != before


@pytest.mark.parametrize(
    ("version", "special", "text"),
    [
        ("v1", (), "Look. USER: <image>\nWhat? ASSISTANT: red<|im_end|>"),
        (
            "phi3",
            ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
            "<|system|>\nLook.<|end|>\n<|user|>\n<image>\nWhat?<|end|>\n<|assistant|>\nred<|end|>",
        ),
        (
            "llama_v3",
            ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>Look.<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|><image>\nWhat?<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>red<|eot_id|>",
        ),
    ],
)
def test_each_version_writes_the_originals_text(
    tmp_path, examples_of, towers, version, special, text
):
    model = make_published(tmp_path / "model", towers)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.save_pretrained(model)
    row = dict(
        image=naming_rows(tmp_path, 1)[0]["image"],
        system="Look.",
        prompt="What? <image>",
        completion="red",
    )
    [example] = examples_of(model, [row], version=version)
    pieces = itertools.groupby(example["input_ids"], lambda token: token >= len(tokenizer))
    assert (
        "".join("<image>" if is_image else tokenizer.decode(list(ids)) for is_image, ids in pieces)
        == text
    )


def test_a_shape_that_cannot_be_is_refused_by_its_key(tmp_path, towers, language_model, published):
    rows = dict(train_file=write_rows(tmp_path / "rows.jsonl", naming_rows(tmp_path, 2)))
    new = (
        SHAPE
        | rows
        | dict(
            model=language_model,
            vision_tower_aux_list=towers,
            vision_tower_aux_token_len_list=AREAS,
        )
    )
    for changes, cause in [
        (dict(image_token_len=10, query_num_list=[10]), "image_token_len: 10 is not the square"),
        (dict(vision_tower_aux_token_len_list=[9, 9, 16, 9]), "a side of 4 is not whole cells"),
        (dict(vision_tower_aux_token_len_list=[9, 9]), "4 towers, and 2 sizes"),
        (dict(query_num_list=[9, 4]), "query_num_list"),
        (dict(stride_of_vision_sampler_layers=3), "do not fit in the language model's 3 blocks"),
        (dict(vision_tower_aux_list=[*towers[:3], language_model]), "this one is llama"),
        (dict(lora_r=4), "train its connector first"),
        (dict(mm_projector_type="mlp2x_gelu"), "mm_projector_type"),
        (dict(image_aspect_ratio="square"), "Cambrian pad"),
    ]:
        assert cause in refusal("check", **new | changes)
    assert "asks for connector_depth 3, and the model has 2" in refusal(
        "check", model=published, connector_depth=3, **rows
    )
