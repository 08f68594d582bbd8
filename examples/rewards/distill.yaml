# Teaches a small chat model to answer as a larger one would. Run it from the root of the checkout:
#
#   build/bin/hone run examples/rewards/distill.yaml --output_dir out/distill
method: distill
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
train_file: examples/rewards/train.jsonl
validation_file: examples/rewards/validation.jsonl

lora_r: 16
learning_rate: 1.0e-3
max_completion_length: 24
num_train_epochs: 1
logging_steps: 5
