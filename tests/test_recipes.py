"""`hone init --from`: recipes in the forms that Axolotl and LLaMA-Factory document."""

import json

import pytest
import yaml

from support import methods
from support.chats import Check
from support.programs import hone, refusal, write_rows

AXOLOTL = """
base_model: {model}
model_type: LlamaForCausalLM
load_in_8bit: false
load_in_4bit: false
strict: false
datasets:
  - path: {folder}/talks.jsonl
    ds_type: json
    type: chat_template
    field_messages: dialog
    roles_to_train: [assistant]
  - path: {folder}/tasks.jsonl
    type: alpaca
    shards: 4
val_set_size: 0.25
sequence_len: 64
sample_packing: true
adapter: lora
lora_model_dir:
lora_r: 4
lora_alpha: 16
lora_target_linear: true
peft_use_dora: true
wandb_project:
gradient_accumulation_steps: 2
num_epochs: 2
optimizer: adamw_bnb_8bit
learning_rate: 0.0002
bf16: auto
flash_attention: true
evals_per_epoch: 4
saves_per_epoch: 1
relora_steps: 10
deepspeed:
tokens: [zzz]
special_tokens:
  pad_token: <pad>
"""
LLAMA_FACTORY = """
### model
model_name_or_path: {model}
stage: dpo
do_train: true
finetuning_type: lora
lora_target: q_proj,v_proj
quantization_bit: 8
pref_loss: ipo
dataset: liked,unlisted
template: own
max_samples: 5
preprocessing_num_workers: 16
plot_loss: true
learning_rate: 5.0e-6
val_size: 1
use_badam: true
"""


def translated(folder, recipe, **keys):
    (folder / "examples").mkdir(exist_ok=True)
    file = folder / "examples" / "recipe.yaml"
    file.write_text(recipe.format(model=folder / "model", folder=folder))
    log = hone("init", "--from", file, output=folder / "job.yaml", **keys).stderr
    text = (folder / "job.yaml").read_text()
    left_out = [line[4:] for line in text.splitlines() if line.startswith("# - ")]
    assert all(line in log for line in left_out) and "will be refused" not in log
    return yaml.safe_load(text), sorted(line.split(":")[0] for line in left_out)


def test_an_axolotl_recipe_becomes_a_job_that_passes_its_check(tmp_path):
    methods.make_writer(tmp_path / "model")
    write_rows(
        tmp_path / "talks.jsonl",
        [{"dialog": row["prompt"] + row["chosen"]} for row in methods.pairs(4)],
    )
    write_rows(
        tmp_path / "tasks.jsonl",
        [{"instruction": word, "output": "zzz"} for word in methods.WORDS[:4]],
    )
    job, left_out = translated(tmp_path, AXOLOTL, lora_r=2)
    wanted = dict(
        lora_r=2,
        lora_alpha=16,
        use_dora=True,
        max_length=64,
        packing=True,
        test_split_size=0.25,
        num_train_epochs=2,
        per_device_train_batch_size=1,
        lr_scheduler_type="cosine",
        eval_steps=0.125,
        save_strategy="epoch",
        added_tokens=["zzz"],
        rename_columns={"dialog": "messages"},
    )
    assert wanted.items() <= job.items() and "bf16" not in job
    assert left_out == [
        "datasets.1.shards",
        "datasets.1.type",
        "model_type, flash_attention",
        "relora_steps",
        "special_tokens.pad_token",
    ]
    assert Check(tmp_path / "job.yaml").train["rows"] == 6


def test_a_llama_factory_recipe_finds_its_data_in_its_catalogue(tmp_path):
    methods.make_writer(tmp_path / "model")
    (tmp_path / "data").mkdir()
    rows = [
        {"q": row["prompt"], "good": row["chosen"], "bad": row["rejected"]}
        for row in methods.pairs(9, chats=False)
    ]
    write_rows(tmp_path / "data" / "liked.jsonl", rows)
    entry = {
        "file_name": "liked.jsonl",
        "ranking": True,
        "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"},
    }
    (tmp_path / "data" / "dataset_info.json").write_text(json.dumps({"liked": entry}))
    job, left_out = translated(tmp_path, LLAMA_FACTORY)
    wanted = dict(
        method="dpo",
        loss_type=["ipo"],
        beta=0.1,
        lora_r=8,
        lora_target_modules=["q_proj", "v_proj"],
        load_in_8bit=True,
        max_length=2048,
    )
    assert wanted.items() <= job.items() and float(job["learning_rate"]) == 5e-6
    assert left_out == [
        "preprocessing_num_workers, plot_loss",
        "template",
        "the data set unlisted",
        "use_badam",
    ]
    assert Check(tmp_path / "job.yaml").train["rows"] == 4


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("base_model: m\nrl: orpo", "Hone has no orpo"),
        ("stage: ppo", "Hone has no ppo"),
        ("stage: sft\nfinetuning_type: freeze", "and no freeze"),
        ("base_model: m\nnum_epochs: many", "num_epochs: expected a number"),
        ("model_name_or_path: m", "is a job file as it is"),
        ("- a list", "expected lines of `key: value`"),
    ],
)
def test_what_would_train_something_else_is_refused(tmp_path, text, words):
    (tmp_path / "recipe.yaml").write_text(text)
    assert words in refusal(
        "init", "--from", tmp_path / "recipe.yaml", output=tmp_path / "job.yaml"
    )
    assert not (tmp_path / "job.yaml").exists()


def test_each_data_sets_names_are_carried_over(tmp_path):
    mappings = {"role": "speaker", "content": "value"}
    sets = [
        {"path": "a/b", "type": "completion", "field": "body"},
        {"path": "a/c", "type": "completion", "field": "words"},
        {"path": "a/d", "roles": {"user": ["guest"]}, "message_property_mappings": mappings},
        {"path": "a/e", "roles": {"assistant": ["agent"]}},
    ]
    file = tmp_path / "recipe.yaml"
    file.write_text(yaml.safe_dump({"base_model": "a/m", "num_epochs": "2", "datasets": sets}))
    hone("init", "--from", file, output=tmp_path / "job.yaml")
    job = yaml.safe_load((tmp_path / "job.yaml").read_text())
    assert (job["dataset_text_field"], job["num_train_epochs"]) == ("body", 2)
    assert job["rename_columns"] == {"words": "body", "speaker": "role"}
    assert job["rename_roles"] == {"guest": "user", "agent": "assistant"}
