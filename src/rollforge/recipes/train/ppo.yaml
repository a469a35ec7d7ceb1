# The quickstart's sums with PPO. The critic is a second copy of the model.
algo: ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: sums
steps: 20
lr: 2e-5
prompts_per_step: 16
group_size: 2
max_new_tokens: 16
eval_samples: 2
epochs_per_step: 1
