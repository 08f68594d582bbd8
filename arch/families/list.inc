// Every family, by its `model_type`. FAMILY(name) stands for the function `describe_name`, which a
// file in this folder defines. Whoever includes this defines FAMILY.

FAMILY(bart)
FAMILY(gpt2)
FAMILY(llama)
FAMILY(llava)
FAMILY(llava_next)
FAMILY(marian)
FAMILY(mbart)
FAMILY(mistral)
FAMILY(olmo2)
FAMILY(phi3)
FAMILY(qwen2)
FAMILY(qwen3)
FAMILY(t5)
