# The quickstart's sums with GSPO, whose clipping takes effect from a step's second update.
algo: gspo
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: sums
steps: 20
lr: 1e-5
prompts_per_step: 4
group_size: 8
max_new_tokens: 16
eval_samples: 2
minibatches: 2
