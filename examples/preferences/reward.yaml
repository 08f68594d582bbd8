# Makes a small chat model into a judge that scores short replies higher. Run it from the root of the checkout:
#
#   build/bin/hone run examples/preferences/reward.yaml --output_dir out/reward
method: reward
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: examples/preferences/train.jsonl
validation_file: examples/preferences/validation.jsonl

lora_r: 16
learning_rate: 3.0e-4
num_train_epochs: 1
logging_steps: 3
