#!/bin/sh
# One Ray cluster: a learner, a sampler and two environment actors start and end with the run.
# With no flags it starts a private Ray on this machine. On a node of a cluster, add --cluster auto.
here=$(dirname "$0")
exec rollforge train "$here/recipe.yaml" --env "$here/guess.py:Guess" --learners 1 --samplers 1 --env-workers 2 "$@"
