"""transformers' Trainer and PEFT, as the reference for Hone's results."""

import functools
import re
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    PreTrainedConfig,
    Trainer,
    TrainingArguments,
)
from transformers.image_utils import load_image
from transformers.trainer_pt_utils import LabelSmoother

from support import cambrian


def load_base(model):
    if "mm_vision_tower_aux_list" in PreTrainedConfig.get_config_dict(model)[0]:
        return cambrian.load(Path(model))
    config = AutoConfig.from_pretrained(model)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    # The default attention drops a cap on its scores.
    caps = getattr(config, "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if caps else {}
    loaded, report = (
        AutoModelForImageTextToText if hasattr(config, "vision_config") else kind
    ).from_pretrained(model, dtype=torch.float32, output_loading_info=True, **options)
    assert not any(report.values()), report
    return loaded


def load(model, adapter=None):
    """Loads a folder, and insists that it has exactly the tensors that are expected."""
    loaded = load_base(model)
    if adapter is None:
        return loaded
    loaded = PeftModel.from_pretrained(loaded, adapter, is_trainable=True)
    keys = loaded.load_adapter(adapter, "default", is_trainable=True)
    assert not keys.missing_keys and not keys.unexpected_keys, keys
    return loaded


def make_adapter(folder, model, **settings):
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **settings}
    base = load(model)
    task = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM"
    get_peft_model(base, LoraConfig(task_type=task, **settings)).save_pretrained(folder)
    return folder


def padded(rows, filler):
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])


@functools.cache
def image_processor(folder):
    return AutoProcessor.from_pretrained(folder).image_processor


def collate(rows, model=None):
    batch = {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], -100),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
    }
    if model is not None and model.config.is_encoder_decoder:
        return batch | {
            "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(batch["labels"])
        }
    # No first token is predicted, but for GPT-2 Trainer would count its label in the divisor.
    batch["labels"][:, 0] = -100
    # As TRL does, whenever the model has a loss that balances its experts.
    text = model.config.get_text_config() if model is not None else None
    if getattr(text, "router_aux_loss_coef", 0) and getattr(text, "num_experts_per_tok", 0):
        batch["output_router_logits"] = True
    if images := [load_image(path) for row in rows for path in row.get("images", [])]:
        batch |= image_processor(model.name_or_path)(images, return_tensors="pt")
    if pictures := [path for row in rows for path in row.get("pictures", [])]:
        batch["pictures"] = pictures
    return batch | join_tensors(rows)


def join_tensors(rows):
    """What a processor gave each row under `tensors`, as it would give that for all."""
    joined = {}
    for name in {name for row in rows for name in row.get("tensors", {})}:
        own = [row["tensors"].get(name) for row in rows]
        if name.endswith("type_ids"):
            types = [
                [0] * len(row["input_ids"]) if each is None else each[0].tolist()
                for row, each in zip(rows, own, strict=True)
            ]
            joined[name] = padded(types, 0)
        else:
            own = [each for each in own if each is not None]
            by_row = own[0].dim() == (4 if name == "pixel_attention_mask" else 5)
            joined[name] = torch.cat(own, int(by_row))
    return joined


def part_of(name):
    """The part of a model that has a parameter, as far as it has a learning rate of its own."""
    for part, pattern in [
        ("aggregator", "vision_sampler|vision_query"),
        ("projector", "projector|newline|merger|connector|embedding_projection"),
        ("tower", "vision_tower|vision_model|visual|embed_vision"),
    ]:
        if re.search(pattern, name):
            return part
    return "language"


def clip_in_fp64(parameters, max_norm):
    """Trainer sums the norm in fp32, which is visibly off on real models."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    # Pieces that stay in the processor's cache are far quicker to widen than whole tensors.
    pieces = (piece.double() for each in gradients for piece in each.flatten().split(1 << 16))
    norm = sum(piece @ piece for piece in pieces).sqrt()
    for gradient in gradients:
        gradient *= min(1.0, max_norm / (norm.item() + 1e-6))
    return norm


def loss_in_fp64(outputs, labels, num_items_in_batch):
    """On a CPU, torch's softmax loses the smallest of 50,000 terms when it sums them in fp32."""
    logits = outputs.logits[:, :-1].flatten(0, 1).double()
    total = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")
    return (total / (num_items_in_batch or (labels[:, 1:] != -100).sum())).float()


def give_rates(trainer, rates):
    """Moves each parameter whose part or name a key of `rates` has to a group with that rate."""
    optimizer = trainer.create_optimizer()
    parts = {
        id(parameter): (part_of(name), *name.split("."))
        for name, parameter in trainer.model.named_parameters()
    }
    for group in list(optimizer.param_groups):
        for part, rate in rates.items():
            moved = [each for each in group["params"] if part in parts[id(each)]]
            group["params"] = [each for each in group["params"] if part not in parts[id(each)]]
            optimizer.add_param_group(group | {"params": moved, "lr": rate})


def train(model, rows, eval_rows=None, callbacks=None, rates=None, fp64_sums=False, **arguments):
    """Trains `model` in place, each step as one batch, and returns its TrainerState."""
    with tempfile.TemporaryDirectory() as folder:
        defaults = dict(
            logging_steps=1,
            save_strategy="no",
            per_device_eval_batch_size=1000,
            remove_unused_columns=False,
        )
        trainer = Trainer(
            model=model,
            args=TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **defaults | arguments),
            train_dataset=rows,
            eval_dataset=eval_rows,
            data_collator=lambda rows: collate(rows, model),
            callbacks=callbacks,
            compute_loss_func=loss_in_fp64 if fp64_sums else None,
        )
        if fp64_sums:
            trainer.accelerator.clip_grad_norm_ = clip_in_fp64
        if rates:
            give_rates(trainer, rates)
        trainer.train()
    return vars(trainer.state)


@torch.no_grad()
def logits(model, rows):
    batch = collate(rows, model)
    labels = batch.pop("labels")
    real = labels != -100 if model.config.is_encoder_decoder else batch["attention_mask"].bool()
    return model.eval()(**batch).logits[real]


@torch.no_grad()
def loss(model, rows, label_smoothing=0.0):
    batch = collate(rows, model)
    outputs = model.eval()(**batch)
    if not label_smoothing:
        return outputs.loss.item()
    shifts = not model.config.is_encoder_decoder
    return LabelSmoother(label_smoothing)(outputs, batch["labels"], shift_labels=shifts).item()


def trained_weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])
