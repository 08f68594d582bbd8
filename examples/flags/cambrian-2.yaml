# The second stage, which also tunes the chat model. After cambrian-1.yaml:
#
#   build/bin/hone run examples/flags/cambrian-2.yaml --output_dir out/cambrian-2
#   diff out/flags/answers.txt out/cambrian-2/generated_predictions.txt
model: out/cambrian-1
train_file: out/flags/train.jsonl
test_file: out/flags/test.jsonl

learning_rate: 1.0e-4
warmup_steps: 4
num_train_epochs: 4
per_device_train_batch_size: 6
group_by_modality_length: true
predict_with_generate: true
generation_max_length: 8
save_strategy: "no"
