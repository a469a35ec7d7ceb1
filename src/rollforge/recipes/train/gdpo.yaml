# The quickstart's sums with GDPO, and two rewards of very different scales.
algo: gdpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: short_sums.py:ShortSums
steps: 20
lr: 2e-5
prompts_per_step: 4
group_size: 8
max_new_tokens: 16
eval_samples: 2
reward_weights: {short: 0.5}
