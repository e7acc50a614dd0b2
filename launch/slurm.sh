#!/usr/bin/env bash
# Submits one training job to Slurm GPU nodes, with one process for each GPU.
#
#   launch/slurm.sh [OPTION...] -- --config=curves --workdir=/shared/runs/curves
#
#   --nodes=N      nodes (1)
#   --gpus=N       GPUs on each node (4)
#   --cpus=N       cores for each GPU (4)
#   --memory=N     GB of the host's memory for each GPU (32)
#   --time=T       the time limit (04:00:00); two minutes before it, the job saves and is requeued
#   --requeues=N   how often at most (20)
#   --python=PATH  an interpreter that has ebml-jax[cuda12], and that the nodes can reach (python3)
#   --dry-run      print the command and submit nothing
#
# Other options, such as --partition=gpu, go to sbatch. The same command resumes.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=1 gpus=4 cpus=4 memory=32 limit=04:00:00 requeues=20 python=python3 extra=()
while [[ $# -gt 0 && $1 != -- ]]; do
  case $1 in
    --nodes=*) nodes=${1#*=} ;;
    --gpus=*) gpus=${1#*=} ;;
    --cpus=*) cpus=${1#*=} ;;
    --memory=*) memory=${1#*=} ;;
    --time=*) limit=${1#*=} ;;
    --requeues=*) requeues=${1#*=} ;;
    --python=*) python=${1#*=} ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    *) extra+=("$1") ;;
  esac
  shift
done
[[ $# -gt 1 ]] || fail "Put ebml-jax's arguments after --; --help shows how."
[[ $nodes =~ ^[1-9][0-9]*$ && $gpus =~ ^[1-9][0-9]*$ ]] || fail "--nodes and --gpus need a positive number."
[[ $cpus =~ ^[1-9][0-9]*$ && $memory =~ ^[1-9][0-9]*$ ]] || fail "--cpus and --memory need a positive number."
[[ $requeues =~ ^[0-9]+$ ]] || fail "--requeues needs a number, or 0 for none."
shift

# Slurm's default is often one core and little memory. It refuses two ways of asking, so the user's own wins.
needs=()
[[ " ${extra[*]-}" =~ \ (-c|--cpus-per-) ]] || needs+=("--cpus-per-task=$cpus")
[[ " ${extra[*]-}" =~ \ --mem([=\ ]|-per-) ]] || needs+=("--mem=$((gpus * memory))G")

# The batch script, for sh. A stopped program exits with 0, as a finished one does, so the time limit's signal
# goes to this script. It stops the tasks through scancel, since srun would answer SIGTERM by killing them.
# shellcheck disable=SC2016
batch=(
  '[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK";' # srun may not inherit it.
  'at_limit() {'
  '  scancel --signal=TERM "$SLURM_JOB_ID"; wait $!; status=$?;'
  '  [ $status = 0 ] || [ $status = 143 ] || exit $status;' # 143: it was stopped outside training.
  "  [ \"\${SLURM_RESTART_COUNT:-0}\" -lt $requeues ] &&"
  '  scontrol requeue "$SLURM_JOB_ID" && exit $status;'
  '  echo "Error: The job is unfinished and was not requeued; submit the same command to resume." >&2; exit 1;'
  '};'
  'job() { trap at_limit USR1; "$@" & wait $!; };'
)

# JAX picks a process's GPU by its local rank, so every process must see all of them: no --gpus-per-task.
run sbatch --job-name=ebml-jax --nodes="$nodes" --ntasks-per-node="$gpus" --gres="gpu:$gpus" \
  --time="$limit" --signal=B:USR1@120 --requeue --open-mode=append \
  ${needs[@]+"${needs[@]}"} ${extra[@]+"${extra[@]}"} \
  --wrap="${batch[*]} job $(quoted srun --kill-on-bad-exit=1 "$python" -m ebml_jax.main "$@" --config.runtime.cluster=true)"
