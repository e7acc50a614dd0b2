#!/usr/bin/env bash
# Trains on a Cloud TPU pod slice.
#
#   launch/tpu.sh ACTION --name=NAME --zone=ZONE [OPTION...] [-- ARGUMENT...]
#
#   create    request the slice, and wait until it is active
#   install   copy this checkout's last commit to every worker, and install it
#   run       run ebml-jax with the arguments on every worker; --workdir should be a gs:// path
#   resume    after a preemption: delete, create, install, then run, which resumes from the bucket
#   delete    give the slice back
#
#   --type=TYPE        the accelerator type (v5litepod-16)
#   --runtime=VERSION  the runtime version, if the type's usual one will not do
#   --project=PROJECT  the Cloud project, if not gcloud's default
#   --spot             ask for cheaper capacity that may be preempted
#   --dry-run          print the commands and run nothing
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

action="" name="" zone="" type=v5litepod-16 runtime="" project="" spot=""
while [[ $# -gt 0 && $1 != -- ]]; do
  case $1 in
    create | install | run | resume | delete) action=$1 ;;
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --type=*) type=${1#*=} ;;
    --runtime=*) runtime=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --spot) spot=--spot ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage && exit ;;
    *) fail "Unknown argument $1; ebml-jax's own go after --." ;;
  esac
  shift
done
[[ $# -eq 0 ]] || shift
[[ -n $action && -n $zone ]] || fail "Give an action, --name and --zone; --help shows how."
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "--name must be lower-case letters, digits and hyphens."
if [[ $action == run || $action == resume ]]; then
  [[ $# -gt 0 ]] || fail "$action needs ebml-jax's arguments after --."
fi
if [[ $action == resume && " $*" != *" --workdir"[=\ ]gs://* ]]; then
  fail "resume deletes the workers and their disks, so it needs --workdir=gs://BUCKET/RUN."
fi
place=(--zone="$zone" ${project:+--project="$project"})

usual_runtime() {
  case $type in
    v6e-*) echo v2-alpha-tpuv6e ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    *) echo tpu-ubuntu2204-base ;;
  esac
}

on_all_workers() {
  run gcloud compute tpus tpu-vm ssh "$name" "${place[@]}" --worker=all --command="$1"
}

create_slice() {
  run gcloud compute tpus queued-resources create "$name" "${place[@]}" --node-id="$name" \
    --accelerator-type="$type" --runtime-version="${runtime:-$(usual_runtime)}" ${spot:+"$spot"}
  local state describe=(gcloud compute tpus queued-resources describe "$name" "${place[@]}")
  describe+=("--format=value(state.state)")
  if $dry_run; then quoted "${describe[@]}" && return; fi
  while state=$("${describe[@]}") || fail "Cannot read the state of $name."; [[ $state != ACTIVE ]]; do
    [[ $state != FAILED && $state != SUSPENDED ]] || fail "The request for $name is $state; delete it and retry."
    echo "$name is $state."
    sleep 30
  done
}

install_package() {
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  run git -C "$(dirname "$0")/.." archive --prefix=ebml-jax/ --output="$folder/ebml-jax.tar" HEAD
  run gcloud compute tpus tpu-vm scp "$folder/ebml-jax.tar" "$name:ebml-jax.tar" "${place[@]}" --worker=all
  # The workers' own Python is older than JAX needs, so uv fetches one.
  on_all_workers "tar xf ebml-jax.tar && cd ebml-jax && python3 -m pip install --user --quiet uv \
&& python3 -m uv venv --seed --clear --python=3.12 && python3 -m uv pip install --python=.venv '.[tpu,gcs]'"
}

run_job() {
  on_all_workers "cd ebml-jax && $(quoted .venv/bin/ebml-jax "$@" --config.runtime.cluster=true)"
}

delete_slice() {
  run gcloud compute tpus queued-resources delete "$name" "${place[@]}" --force --quiet
}

case $action in
  create) create_slice ;;
  install) install_package ;;
  run) run_job "$@" ;;
  delete) delete_slice ;;
  resume)
    delete_slice || echo "Could not delete $name; creating it all the same." >&2
    create_slice
    install_package
    run_job "$@"
    ;;
esac
