#!/usr/bin/env bash
# Submits one training job to Slurm GPU nodes, with one process for each GPU.
#
#   launch/slurm.sh [OPTION...] -- --config=curves --workdir=/shared/runs/curves
#
#   --nodes=N      nodes (1)
#   --gpus=N       GPUs on each node (4)
#   --time=T       the time limit (04:00:00); two minutes before it, the job saves and exits
#   --python=PATH  an interpreter that has ebml-jax[cuda12], and that the nodes can reach (python3)
#   --dry-run      print the command and submit nothing
#
# Other options, such as --partition=gpu, go to sbatch. The same command resumes.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=1 gpus=4 limit=04:00:00 python=python3 extra=()
while [[ $# -gt 0 && $1 != -- ]]; do
  case $1 in
    --nodes=*) nodes=${1#*=} ;;
    --gpus=*) gpus=${1#*=} ;;
    --time=*) limit=${1#*=} ;;
    --python=*) python=${1#*=} ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    *) extra+=("$1") ;;
  esac
  shift
done
[[ $# -gt 1 ]] || fail "Put ebml-jax's arguments after --; --help shows how."
[[ $nodes =~ ^[1-9][0-9]*$ && $gpus =~ ^[1-9][0-9]*$ ]] || fail "--nodes and --gpus need a positive number."
shift

# JAX picks a process's GPU by its local rank, so every process must see all of them: no --gpus-per-task.
run sbatch --job-name=ebml-jax --nodes="$nodes" --ntasks-per-node="$gpus" --gres="gpu:$gpus" \
  --time="$limit" --signal=TERM@120 --requeue ${extra[@]+"${extra[@]}"} \
  --wrap="$(quoted srun --kill-on-bad-exit=1 "$python" -m ebml_jax.main "$@" --config.runtime.cluster=true)"
