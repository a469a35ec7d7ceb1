#!/usr/bin/env bash
# A learner on every GPU of the allocation. From a directory that all nodes mount, with Rollforge's environment active:
#   sbatch slurm.sh recipe.yaml --out runs/first
# A job that is requeued resumes from the last checkpoint.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@300
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head="${nodes[0]}:6379"
srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" ray start --block --head --port=6379 --include-dashboard=false &
for node in "${nodes[@]:1}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --block --address="$head" &
done

learners=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))
# A dry run succeeds once every node has joined.
for _ in $(seq 30); do
    rollforge train "$@" --cluster "$head" --learners "$learners" --dry-run && break
    sleep 5
done

# With exec, Slurm's early SIGTERM reaches Rollforge, which saves a checkpoint.
exec rollforge train "$@" --cluster "$head" --learners "$learners"
