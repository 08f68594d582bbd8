# Teaches a small chat model to prefer short replies. Run it from the root of the checkout:
#
#   build/bin/hone run examples/preferences/dpo.yaml --output_dir out/dpo
method: dpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: examples/preferences/train.jsonl
validation_file: examples/preferences/validation.jsonl

lora_r: 16
learning_rate: 1.0e-3
loss_type: [sigmoid, sft]
num_train_epochs: 1
logging_steps: 3
