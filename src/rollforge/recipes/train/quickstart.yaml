# A minute or two on a laptop CPU: the model learns to answer a small sum directly, and then stop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: sums
steps: 20
lr: 2e-5
prompts_per_step: 4
group_size: 8
max_new_tokens: 16
eval_samples: 2
