# Teaches DistilBERT which team should read a message. Run it from the root of the checkout:
#
#   build/bin/hone run examples/classify/job.yaml --output_dir out/teams
method: classify
model_name_or_path: distilbert/distilbert-base-uncased
train_file: examples/classify/train.csv
validation_file: examples/classify/validation.csv

num_train_epochs: 3
logging_steps: 6
load_best_model_at_end: true
metric_for_best_model: f1
save_strategy: "no"
