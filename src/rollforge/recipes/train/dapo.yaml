# The quickstart's sums with DAPO. sampling_rounds is low, since most groups are entirely correct by the end.
algo: dapo
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: sums
steps: 20
lr: 2e-5
prompts_per_step: 4
group_size: 8
max_new_tokens: 16
eval_samples: 2
sampling_rounds: 3
