# rollforge eval gsm8k --model MODEL
env: math
tasks: hf:openai/gsm8k:main:test
max_new_tokens: 1024
temperature: 0
