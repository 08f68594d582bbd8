# Teaches a small chat model, by rewards alone, to answer with the one word that is asked for.
# Run it from the root of the checkout:
#
#   build/bin/hone run examples/rewards/grpo.yaml --output_dir out/grpo
method: grpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: examples/rewards/train.jsonl
validation_file: examples/rewards/validation.jsonl

# At first no answer is exact, so the second grader gives credit for coming close.
graders:
  - {name: exact, type: string_check, operation: eq, reference: "{{item.answer}}"}
  - {name: close, type: text_similarity, evaluation_metric: fuzzy_match, reference: "{{item.answer}}"}

lora_r: 16
learning_rate: 1.0e-3
per_device_train_batch_size: 32
num_generations: 8
num_generations_eval: 2
max_completion_length: 16
max_steps: 40
logging_steps: 5
