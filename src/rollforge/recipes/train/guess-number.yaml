# A multi-turn game on a laptop CPU: the model has three guesses at a number among five.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: guess_number
steps: 20
lr: 2e-5
prompts_per_step: 4
group_size: 8
max_new_tokens: 12
eval_samples: 2
