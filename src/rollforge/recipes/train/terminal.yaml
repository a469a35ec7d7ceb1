# One-command file operations in a sandbox, on a laptop CPU. Give --model the run of the recipe `terminal-sft`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: harbor
env_args:
  families: [copy-file, rename-file, delete-file, make-directory]
  tasks_per_family: 8
  editing_tools: false
steps: 6
lr: 3e-5
prompts_per_step: 4
group_size: 8
max_turns: 1
max_new_tokens: 48
eval_samples: 2
