model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20
lr: 2.0e-5
prompts_per_step: 4
group_size: 8
max_new_tokens: 8
