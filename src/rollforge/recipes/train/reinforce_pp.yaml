# The quickstart's sums with REINFORCE++, which needs no groups.
algo: reinforce_pp
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: sums
steps: 20
lr: 2e-5
prompts_per_step: 16
group_size: 2
max_new_tokens: 16
eval_samples: 2
