# The first stage of a small Cambrian: three towers are joined to a chat model, and only what lies between
# them is trained. From the root of the checkout:
#
#   .venv/bin/python examples/flags/draw_flags.py
#   build/bin/hone run examples/flags/cambrian-1.yaml --output_dir out/cambrian-1
model: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: out/flags/train.jsonl

vision_tower_aux_list:
  - google/siglip-base-patch16-224
  - facebook/dinov2-small-res224
  - timm/convnext_atto.d2_in1k-res256
vision_tower_aux_token_len_list: [64, 64, 256]
image_token_len: 16
vision_hidden_size: 256
connector_depth: 2
connector_only: false
num_of_vision_sampler_layers: 3
start_of_vision_sampler_layers: 0
stride_of_vision_sampler_layers: 10

tune_mm_mlp_adapter: true
learning_rate: 1.0e-3
mm_vision_sampler_lr: 5.0e-4
warmup_steps: 4
num_train_epochs: 8
per_device_train_batch_size: 6
save_strategy: "no"
