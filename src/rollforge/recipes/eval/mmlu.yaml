# rollforge eval mmlu --model MODEL
env: mcqa
tasks: hf:cais/mmlu:all:test
max_new_tokens: 1024
temperature: 0
