#!/usr/bin/env bash
# Runs one training job as N processes on this machine, which is how a cluster run behaves.
#
#   launch/local.sh N --config=sine --workdir=runs/sine
#
# If one process dies the others are stopped. The same command resumes.
# PYTHON names the interpreter. Each process gets one of the visible GPUs, or without any
# JAX_NUM_CPU_DEVICES devices, one by default.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]?$ ]]; then
  echo "Usage: $0 N ARGUMENT...   (N is 1 to 99; the arguments go to ebml-jax)" >&2
  exit 2
fi
processes=$1
shift
python=${PYTHON:-python3}

# Prints 0 also where JAX would not use them.
count_gpus() {
  if [[ ${JAX_PLATFORMS:-} == cpu ]] || ! "$python" -c 'import jax_plugins' 2>/dev/null; then
    echo 0
  elif [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
    tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true
  else
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true
  fi
}
gpus=$(count_gpus)
if ((gpus > 0 && gpus < processes)); then
  echo "Error: $processes processes need a GPU each, and JAX sees $gpus. Start fewer, or set JAX_PLATFORMS=cpu." >&2
  exit 2
fi

port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export JAX_NUM_CPU_DEVICES=${JAX_NUM_CPU_DEVICES:-1}

pids=()
for ((id = 0; id < processes; id++)); do
  # NCCL refuses two processes on one GPU.
  JAX_LOCAL_DEVICE_IDS=$id "$python" -m ebml_jax.main "$@" --config.runtime.coordinator="127.0.0.1:$port" \
    --config.runtime.processes="$processes" --config.runtime.process_id="$id" &
  pids+=($!)
done
trap 'kill -TERM "${pids[@]}" 2>/dev/null || true' TERM INT

running() { jobs -rp | wc -l; }
while (($(running) == processes)); do sleep 0.2 || true; done
# After a clean end the others follow within moments. After a crash they would wait for minutes.
status=0
for pid in "${pids[@]}"; do
  if ! kill -0 "$pid" 2>/dev/null; then wait "$pid" || status=$?; fi
done
if ((status == 2)); then sleep 2; fi  # Lets process 0 print the user's mistake.
if ((status != 0)); then kill -KILL "${pids[@]}" 2>/dev/null || true; fi
for pid in "${pids[@]}"; do
  wait "$pid" 2>/dev/null || { failure=$?; ((status != 0)) || status=$failure; }
done
exit "$status"
