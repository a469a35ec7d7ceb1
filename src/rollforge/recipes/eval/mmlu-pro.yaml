# rollforge eval mmlu-pro --model MODEL
env: mcqa
tasks: hf:TIGER-Lab/MMLU-Pro:test
max_new_tokens: 4096
temperature: 0
