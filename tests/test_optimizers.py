"""Each optimizer against the package that Trainer would use, and its exact resume."""

import shutil

import galore_torch
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from support import oracle
from support.bnb import rounding_to_nearest
from support.models import make_model
from support.parity import SETTINGS, compare
from support.programs import column, hone, json_lines, read_state, refusal, train, without_timings

GALORE = dict(
    optim_target_modules=["attn", r".*\.up_proj"], optim_args="rank=4, update_proj_gap=7, scale=2"
)
# Trainer passes GaLore no weight decay.
UNDECAYED = dict(GALORE, weight_decay=0)
# Its MLP and its embeddings are large enough for 8 bits, and end within a group of codes.
WIDE = dict(hidden_size=64, intermediate_size=65 * 2, attention_bias=False, mlp_bias=False)


def compare_with(tmp_path, model=None, **settings):
    as_flag = {"optim_target_modules": ",".join(settings.get("optim_target_modules", [])) or None}
    model = model or make_model(tmp_path / "model", "mistral")
    # Trainer's default, also for a schedule-free optimizer.
    settings = {"lr_scheduler_type": "linear"} | settings
    compare(tmp_path, model, only_hone=as_flag | settings.pop("only_hone", {}), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        dict(optim="adafactor"),
        dict(optim="sgd", learning_rate=0.3),
        dict(optim="sgd", learning_rate=0.1, optim_args="momentum=0.9,dampening=0.2"),
        dict(optim="sgd", learning_rate=0.1, optim_args="momentum=0.8, nesterov=true"),
        dict(optim="schedule_free_adamw", optim_args="r=0.5,weight_lr_power=1"),
        dict(
            optim="schedule_free_radam",
            lr_scheduler_type="constant",
            warmup_steps=0,
            learning_rate=0.05,
        ),
        dict(optim="galore_adamw", **UNDECAYED),
        dict(optim="galore_adafactor", **UNDECAYED),
        *(
            dict(
                UNDECAYED,
                optim="galore_adamw",
                warmup_steps=0,
                optim_args=f"rank=4,proj_type={sides}",
            )
            for sides in ("reverse_std", "full")
        ),
    ],
    ids=lambda settings: f"{settings['optim']} {settings.get('optim_args', '')}",
)
def test_it_follows_trainer(tmp_path, settings):
    compare_with(tmp_path, **settings)


def test_weights_that_are_stored_transposed(tmp_path):
    compare_with(tmp_path, make_model(tmp_path / "model", "gpt2"), optim="schedule_free_adamw")


def test_galore_applies_the_keys_that_trainer_drops(tmp_path, monkeypatch):
    class Told(galore_torch.GaLoreAdamW):
        def __init__(self, groups, lr):
            plain, projected = groups
            vectors = {"params": [p for p in plain["params"] if p.dim() == 1], "weight_decay": 0}
            matrices = {"params": [p for p in plain["params"] if p.dim() == 2]}
            super().__init__(
                [vectors, matrices, projected], lr, (0.8, 0.9), 1e-4, SETTINGS["weight_decay"]
            )

    monkeypatch.setattr(galore_torch, "GaLoreAdamW", Told)
    compare_with(
        tmp_path, optim="galore_adamw", adam_beta1=0.8, adam_beta2=0.9, adam_epsilon=1e-4, **GALORE
    )


def test_8_bit_adamw_follows_bitsandbytes(tmp_path):
    with rounding_to_nearest():
        compare_with(tmp_path, make_model(tmp_path / "model", **WIDE), optim="adamw_bnb_8bit")


def test_8_bit_galore_follows_its_package(tmp_path, monkeypatch):
    # Its constructor passes arguments that bitsandbytes no longer has, and it waits for CUDA.
    def construct(self, groups, lr):
        super(galore_torch.GaLoreAdamW8bit, self).__init__("adam", groups, lr, optim_bits=8)

    monkeypatch.setattr(galore_torch.GaLoreAdamW8bit, "__init__", construct)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    settings = dict(UNDECAYED, optim="galore_adamw_8bit", optim_args="rank=4")
    # The projected gradients of its MLP are large enough for 8 bits.
    model = make_model(tmp_path / "model", "mistral", intermediate_size=1040)
    with rounding_to_nearest():
        compare_with(tmp_path, model, **settings)


def test_only_large_matrices_get_8_bits(tmp_path, job):
    model = make_model(tmp_path / "model", **WIDE)
    keys = job | dict(model=model, max_steps=1, backend="cpu", output_dir=tmp_path / "out")
    assert (
        "paged_adamw_8bit runs as adamw_8bit"
        in hone("run", optim="paged_adamw_8bit", **keys).stderr
    )
    state = load_file(tmp_path / "out" / "checkpoint-1" / "optimizer.safetensors")

    def bytes_a_value(name, values):
        return sum(tensor.nbytes for key, tensor in state.items() if name in key) / values

    assert bytes_a_value("layers.0.self_attn.q_proj", 64 * 64) == 2 + 8 / 256
    assert bytes_a_value("layers.0.self_attn.k_proj", 32 * 64) == 8
    assert bytes_a_value("embed_tokens", 67 * 64) == 8


@pytest.mark.parametrize(
    "optim",
    [
        "adafactor",
        "adamw_8bit",
        "galore_adamw",
        "galore_adamw_8bit",
        "galore_adafactor",
        "schedule_free_adamw",
        "schedule_free_radam",
        "sgd",
    ],
)
def test_a_resume_is_exact_and_half_precision_learns(tmp_path, job, validation_file, optim):
    keys = job | dict(
        model=make_model(tmp_path / "model", **WIDE), optim=optim, dtype="fp16", max_steps=14
    )
    keys |= dict(
        validation_file=validation_file, eval_steps=4, save_steps=6, lr_scheduler_type="constant"
    )
    if optim.startswith("galore"):
        keys |= dict(optim_target_modules="all-linear", optim_args="rank=32,update_proj_gap=4")
    if optim in ("sgd", "schedule_free_radam"):
        keys |= dict(learning_rate=0.1, optim_args="momentum=0.9" if optim == "sgd" else None)
    whole = train(tmp_path / "whole", **keys)
    assert column(whole, "eval_loss")[-1] < column(whole, "eval_loss")[0] - 0.01

    shutil.copytree(tmp_path / "whole" / "checkpoint-6", tmp_path / "out" / "checkpoint-6")
    resumed = train(tmp_path / "out", resume_from_checkpoint=True, **keys)
    assert without_timings(resumed) == without_timings(whole)
    weights = [(tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "out")]
    assert weights[0] == weights[1]


def test_a_schedule_free_checkpoint_holds_the_averaged_weights(tmp_path, job, validation_file):
    keys = dict(
        optim="schedule_free_adamw", validation_file=validation_file, eval_steps=4, save_steps=4
    )
    evaluated = column(train(tmp_path, **job, **keys), "eval_loss")[1]
    rows = json_lines(validation_file.read_text())
    assert oracle.loss(oracle.load(tmp_path / "checkpoint-4"), rows) == approx(evaluated, rel=1e-5)


def test_a_galore_target_that_matches_nothing_gets_a_warning(job):
    log = hone("check", **job, optim="galore_adamw", optim_target_modules="mlp,atn").stderr
    assert "'atn' matches no linear layer" in log and "'mlp'" not in log
    keys = dict(optim="galore_adamw", optim_target_modules="atn")
    assert "atn matches none of the linear layers: down_proj" in refusal("check", **job, **keys)


def test_the_flag_adafactor_and_a_change_of_optimizer(tmp_path, job):
    hone("run", "--adafactor", **job, save_steps=4, output_dir=tmp_path, backend="cpu")
    assert any(
        "exp_avg_sq_row" in key
        for key in load_file(tmp_path / "checkpoint-4" / "optimizer.safetensors")
    )
    before = read_state(tmp_path)
    message = refusal("run", "--resume_from_checkpoint", **job, output_dir=tmp_path)
    assert "differ in their optimizer: adafactor and adamw" in message
    assert read_state(tmp_path) == before


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (dict(optim="adafactr"), "did you mean 'adafactor'?"),
        (dict(optim="adafactor", optim_args="beta1=0.9"), "adafactor does not take 'beta1'"),
        (dict(optim="sgd", optim_args="momentum=much"), "momentum must be a number from 0"),
        (dict(optim="sgd", optim_args="nesterov=1"), "nesterov needs a momentum"),
        (dict(optim="galore_adamw"), "needs optim_target_modules"),
        (
            dict(optim="galore_adamw", optim_target_modules="mlp", optim_args="rank=0"),
            "rank must be",
        ),
        (
            dict(optim="galore_adamw", optim_target_modules="c_attn"),
            "c_attn matches none of the linear layers: down_proj, gate_proj",
        ),
        (dict(optim="galore_adamw", optim_target_modules="(mlp"), "optim_target_modules: '(mlp'"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, job, keys, words):
    assert words in refusal("run", **job, **keys, output_dir=tmp_path / "out")
