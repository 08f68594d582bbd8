# Teaches T5 a shop's own Romanian wording. From the root of the checkout:
#
#   hone run examples/translation/job.yaml --output_dir out/translation
model: google-t5/t5-small
train_file: examples/translation/train.jsonl
validation_file: examples/translation/validation.jsonl
test_file: examples/translation/test.jsonl
source_lang: en
target_lang: ro
source_prefix: "translate English to Romanian: "

optim: adafactor
learning_rate: 1e-3
num_train_epochs: 1
predict_with_generate: true
num_beams: 4
save_strategy: "no"
