# Teaches SmolVLM to read six of the flags that ships signal with. From the root of the checkout:
#
#   .venv/bin/python examples/flags/draw_flags.py
#   build/bin/hone run examples/flags/smolvlm.yaml --output_dir out/smolvlm-flags
#   diff out/flags/answers.txt out/smolvlm-flags/generated_predictions.txt
model: HuggingFaceTB/SmolVLM-256M-Instruct
train_file: out/flags/train.jsonl
test_file: out/flags/test.jsonl
# One tile shows a flag well enough.
do_image_splitting: false

lora_r: 16
learning_rate: 5.0e-4
mm_projector_lr: 1.0e-4
warmup_steps: 4
num_train_epochs: 4
per_device_train_batch_size: 2
predict_with_generate: true
generation_max_length: 8
save_strategy: "no"
