# Teaches a small chat model to turn café orders into tickets. Run it from the root of the checkout:
#
#   build/bin/hone run examples/orders/job.yaml --output_dir out/orders
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: examples/orders/train.jsonl
validation_file: examples/orders/validation.jsonl

lora_r: 16
learning_rate: 1.0e-3
lr_scheduler_type: cosine
warmup_steps: 3
num_train_epochs: 1
per_device_train_batch_size: 8

logging_steps: 5
eval_steps: 15
