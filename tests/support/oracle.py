"""transformers' Trainer and PEFT, as the reference for Hone's results."""

import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    Trainer,
    TrainingArguments,
)


def load(model, adapter=None):
    """Loads a folder, and insists that it has exactly the tensors that are expected."""
    encodes = AutoConfig.from_pretrained(model).is_encoder_decoder
    loaded, report = (AutoModelForSeq2SeqLM if encodes else AutoModelForCausalLM).from_pretrained(
        model, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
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
    return batch


def clip_in_fp64(parameters, max_norm):
    """Trainer sums the norm in fp32, which is visibly off on real models."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = sum(gradient.double().square().sum() for gradient in gradients).sqrt()
    for gradient in gradients:
        gradient *= min(1.0, max_norm / (norm.item() + 1e-6))
    return norm


def train(model, rows, eval_rows=None, callbacks=None, **arguments):
    """Trains `model` in place, each step as one batch, and returns its TrainerState."""
    with tempfile.TemporaryDirectory() as folder:
        defaults = dict(logging_steps=1, save_strategy="no", per_device_eval_batch_size=1000)
        trainer = Trainer(
            model=model,
            args=TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **defaults | arguments),
            train_dataset=rows,
            eval_dataset=eval_rows,
            data_collator=lambda rows: collate(rows, model),
            callbacks=callbacks,
        )
        trainer.accelerator.clip_grad_norm_ = clip_in_fp64
        trainer.train()
    return vars(trainer.state)


@torch.no_grad()
def logits(model, rows):
    batch = collate(rows, model)
    labels = batch.pop("labels")
    real = labels != -100 if model.config.is_encoder_decoder else batch["attention_mask"].bool()
    return model.eval()(**batch).logits[real]


@torch.no_grad()
def loss(model, rows):
    return model.eval()(**collate(rows, model)).loss.item()


def trained_weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])
