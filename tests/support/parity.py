"""Trains a model in Hone and in Trainer, and compares each step."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import torch
from pytest import approx
from torch.nn import functional

from support import oracle
from support.models import counting_rows
from support.programs import Cluster, column, read_state, train, write_rows

ROWS = counting_rows(30)
HELD_OUT = counting_rows(9, seed=1)
SETTINGS = dict(
    max_steps=20,
    per_device_train_batch_size=4,
    learning_rate=3e-3,
    warmup_steps=3,
    weight_decay=0.1,
    max_grad_norm=0.5,
    train_sampling_strategy="sequential",
)
RATES = {
    "projector": "mm_projector_lr",
    "aggregator": "mm_vision_sampler_lr",
    "tower": "vision_tower_lr",
}
# conftest.py closes it after the last test.
AT_THE_END = contextlib.ExitStack()


@functools.cache
def warm_cluster():
    """This process's own. Its trainer lives on between jobs, and so loads LibTorch only once."""
    folder = Path(AT_THE_END.enter_context(tempfile.TemporaryDirectory()))
    cluster = AT_THE_END.enter_context(contextlib.closing(Cluster(folder)))
    cluster.start_worker(threads=len(os.sched_getaffinity(0)), model_root="/")
    return cluster


def train_warm(output_dir, **keys):
    """As `train`, to which it leaves the jobs of several ranks."""
    if "num_processes" in keys:
        return train(output_dir, **keys)
    cluster = warm_cluster()
    job = cluster.submit(**keys)
    cluster.hone("wait", job)
    cluster.hone("download", job, output_dir=output_dir)
    return read_state(output_dir)


def assert_same_steps(ours, theirs, tolerance):
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss", "train_loss"):
        assert column(ours, name) == approx(column(theirs, name), rel=tolerance, abs=0), name
    assert column(ours, "step") == column(theirs, "step")
    assert column(ours, "epoch") == approx(column(theirs, "epoch"))


def freeze(model, keys):
    """Leaves what is trained as those keys of Hone's have it, and returns the model."""
    for name, parameter in model.named_parameters():
        part = oracle.part_of(name)
        if (part == "tower" and keys.get("freeze_vision_tower", True)) or (
            part == "language" and keys.get("freeze_language_model")
        ):
            parameter.requires_grad_(False)
    return model


def typed(rows):
    """A row may have another form for Hone, which must come to the same tokens."""
    return [row.get("typed", row) for row in rows]


def compare(
    folder,
    model,
    adapter=None,
    rows=ROWS,
    held_out=HELD_OUT,
    only_hone=None,
    fp64_sums=False,
    **changes,
):
    """Trains both, and checks the logs, the change in the weights and the result's logits."""
    only_hone = only_hone or {}
    settings = SETTINGS | dict(eval_strategy="steps", eval_steps=10, eval_on_start=True) | changes
    reference = freeze(oracle.load(model, adapter), only_hone)
    start, start_logits = oracle.trained_weights(reference), oracle.logits(reference, held_out)
    rates = {part: only_hone[key] for part, key in RATES.items() if key in only_hone}
    theirs = oracle.train(reference, rows, held_out, rates=rates, fp64_sums=fp64_sums, **settings)

    result = folder / "result"
    files = dict(
        train_file=write_rows(folder / "train.jsonl", typed(rows)),
        validation_file=write_rows(folder / "validation.jsonl", typed(held_out)),
    )
    settings |= files | {"save_strategy": "no"} | only_hone
    ours = train_warm(result, model=model, adapter_name_or_path=adapter, **settings)
    assert len(column(ours, "loss")) >= 20
    assert_same_steps(ours, theirs, 1e-4)

    loaded = freeze(oracle.load(model, result) if adapter else oracle.load(result), only_hone)
    for got, wanted, before in [
        (oracle.trained_weights(loaded), oracle.trained_weights(reference), start),
        (oracle.logits(loaded, held_out), oracle.logits(reference, held_out), start_logits),
    ]:
        assert (got - wanted).double().norm() < 5e-3 * (wanted - before).double().norm()
    held_out_loss = oracle.loss(loaded, held_out, changes.get("label_smoothing_factor", 0.0))
    assert column(ours, "eval_loss")[-1] == approx(held_out_loss, rel=1e-5)


def compare_dpo(folder, model, pairs, chosen, rejected):
    """Holds DPO on those pairs to its formula, on the reference's scores of their two sides."""
    keys = dict(
        method="dpo",
        beta=0.5,
        max_steps=5,
        per_device_train_batch_size=len(pairs),
        learning_rate=1e-3,
    )
    keys |= dict(router_aux_loss_coef=0)
    keys |= dict(lr_scheduler_type="constant", max_grad_norm=0, logging_steps=1, save_strategy="no")
    state = train_warm(
        folder / "out", model=model, train_file=write_rows(folder / "pairs.jsonl", pairs), **keys
    )

    policy = freeze(oracle.load(model), {})
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-3, weight_decay=0)

    def margins():
        batch = oracle.collate(chosen + rejected, policy)
        labels = batch.pop("labels")[:, 1:]
        losses = functional.cross_entropy(
            policy(**batch).logits[:, :-1].mT, labels, reduction="none"
        ).sum(1)
        return losses[len(pairs) :] - losses[: len(pairs)]

    start, losses = margins().detach(), []
    for _ in range(keys["max_steps"]):
        loss = -functional.logsigmoid(0.5 * (margins() - start)).mean()
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert column(state, "loss") == approx(losses, rel=1e-4, abs=1e-6)
