# The mean reward is IFEval's prompt-level strict accuracy. For loose accuracy, add --env-args '{"loose": true}'.
env: instruction_following
tasks: hf:google/IFEval:default:train
max_new_tokens: 1280  # as in lm-evaluation-harness
temperature: 0
