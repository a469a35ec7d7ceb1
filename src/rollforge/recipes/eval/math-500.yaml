# rollforge eval math-500 --model MODEL
env: math
tasks: hf:HuggingFaceH4/MATH-500:test
max_new_tokens: 32768  # as in lighteval: reasoning models need it
temperature: 0
