# AIME 2024. With only 30 problems, one sample per problem has high variance.
env: math
tasks: hf:HuggingFaceH4/aime_2024:train
max_new_tokens: 32768  # as in lighteval: reasoning models need it
temperature: 0.6
samples: 16
