# GPQA Diamond. The data set is gated: accept its terms and log in first. The seed shuffles the options.
env: mcqa
tasks: hf:Idavidrein/gpqa:gpqa_diamond:train
max_new_tokens: 32768  # as in lighteval: reasoning models need it
temperature: 0.6
samples: 4
