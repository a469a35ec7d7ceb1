#!/bin/sh
# The trainer's side of separate clusters. It needs the address that serve.sh printed, and none of the environment's code.
#   ROLLFORGE_TOKEN=SECRET ./train_apart.sh http://HOST:8000
# Add --cluster auto --learners N to train on a Ray cluster of its own.
address=${1:?Give the address of the environment, such as http://127.0.0.1:8000}
shift
exec rollforge train "$(dirname "$0")/recipe.yaml" --env "$address" "$@"
