# The warm start for the recipe `terminal`: a few examples teach the model to call the tool `bash`.
algo: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: shell-calls.jsonl
steps: 6
batch_size: 4
lr: 1e-4
