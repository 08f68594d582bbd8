"""bitsandbytes as the oracle for 4-bit weights and 8-bit moments."""

import contextlib
import runpy
from unittest import mock

import bitsandbytes
import torch
from bitsandbytes.backends.default import ops as portable
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


@contextlib.contextmanager
def rounding_to_nearest():
    """Its C code for CPUs finds 8-bit codes through a coarse table. This puts its portable code in
    that place, which takes the nearest, as its CUDA kernels do."""
    found = {}

    def keep(name, _device):
        return lambda function: found.setdefault(name, function)

    with mock.patch.object(bitsandbytes._ops, "register_kernel", keep):
        runpy.run_module(portable.__name__)
    nearest = found["bitsandbytes::quantize_blockwise"]
    with mock.patch.object(torch.ops.bitsandbytes, "quantize_blockwise", nearest):
        nearest.default = nearest
        yield


def load_in_4bit(folder, nested=True, kind=AutoModelForCausalLM, **settings):
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested, **settings
    )
    # A CPU with AVX-512's bf16 would get a kernel that rounds to bf16 and fails on narrow layers.
    with mock.patch.object(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False):
        return kind.from_pretrained(
            folder, dtype=torch.float32, quantization_config=config, device_map="cpu"
        )


def expanded(model):
    """The model's 4-bit weights by name, as bitsandbytes expands them."""
    return {
        f"{name}.weight": bitsandbytes.functional.dequantize_4bit(
            module.weight.data, module.weight.quant_state
        )
        for name, module in model.named_modules()
        if isinstance(module, bitsandbytes.nn.Linear4bit)
    }
