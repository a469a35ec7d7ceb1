# On a laptop CPU: rewards a vision-language model for naming the color of a shape within three tokens.
model: HuggingFaceTB/SmolVLM-256M-Instruct
env: shape_color
processor_kwargs: {do_image_splitting: false} # one tile of 64 tokens for each image, not 17
steps: 6
lr: 2e-5
prompts_per_step: 3
group_size: 8
max_new_tokens: 3
eval_samples: 8
