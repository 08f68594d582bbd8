# Joins a vision tower to a small chat model, and teaches that model and the projector between them to
# name coloured shapes. From the root of the checkout:
#
#   .venv/bin/python examples/shapes/make_pictures.py
#   build/bin/hone run examples/shapes/job.yaml --output_dir out/shapes
#   diff out/pictures/answers.txt out/shapes/generated_predictions.txt
model: HuggingFaceTB/SmolLM2-135M-Instruct
vision_tower: google/siglip-base-patch16-224
train_file: out/pictures/train.jsonl
test_file: out/pictures/test.jsonl

learning_rate: 1.0e-4
mm_projector_lr: 5.0e-4
warmup_steps: 5
num_train_epochs: 3
per_device_train_batch_size: 2
predict_with_generate: true
generation_max_length: 8
save_strategy: "no"
