# On-policy distillation on the quickstart's sums, with a larger model of the same family as the teacher.
algo: distill
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
env: sums
steps: 20
prompts_per_step: 16
max_new_tokens: 16
