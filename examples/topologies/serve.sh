#!/bin/sh
# The environment side of the other two topologies: one HTTP address in front of two Ray actors.
# With no flags it starts a private Ray and listens on 127.0.0.1:8000. On a node of a cluster, for other machines:
#   ROLLFORGE_TOKEN=SECRET ./serve.sh --cluster auto --host 0.0.0.0
exec rollforge serve env "$(dirname "$0")/guess.py:Guess" --env-workers 2 "$@"
