#!/usr/bin/env bash
# Trains on a Cloud TPU pod slice.
#
#   launch/tpu.sh ACTION --name=NAME --zone=ZONE [OPTION...] [-- ARGUMENT...]
#
#   create    request the slice, and wait until it is active
#   install   copy this checkout's last commit to every worker, and install it with the libraries of its date
#   run       start ebml-jax with the arguments on every worker, and follow it; --workdir must be a gs:// path
#   logs      follow the job again: it outlives the connection, and Ctrl-C
#   stop      make the job save and exit
#   resume    after a preemption: delete, create, install the same commit, and run, which resumes from the bucket
#   delete    stop the job, and give the slice back
#
#   --type=TYPE        the accelerator type (v5litepod-16)
#   --runtime=VERSION  the runtime version, if the type's usual one will not do
#   --project=PROJECT  the Cloud project, if not gcloud's default
#   --data=PATH        for run and resume: a file, folder or gs:// path that every worker gets as data.path
#   --weights=PATH     the same for data.weights
#   --commit=COMMIT    what to install; by default HEAD, or for resume what this machine installed before
#   --extras=LIST      what to install besides tpu and gcs (images,molecules,tfds)
#   --spot             ask for cheaper capacity that may be preempted
#   --dry-run          print the commands and run nothing
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

action="" name="" zone="" type=v5litepod-16 runtime="" project="" spot=""
data="" weights="" commit="" extras=images,molecules,tfds
while [[ $# -gt 0 && $1 != -- ]]; do
  case $1 in
    create | install | run | logs | stop | resume | delete) action=$1 ;;
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --type=*) type=${1#*=} ;;
    --runtime=*) runtime=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --data=*) data=${1#*=} ;;
    --weights=*) weights=${1#*=} ;;
    --commit=*) commit=${1#*=} ;;
    --extras=*) extras=${1#*=} ;;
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
[[ $extras =~ ^([a-z0-9]+(,[a-z0-9]+)*)?$ ]] || fail "--extras needs names and commas, such as images,molecules."
# The shell leaves a tilde after = as it is.
data=${data/#\~\//$HOME/} weights=${weights/#\~\//$HOME/}
if [[ $action == run || $action == resume ]]; then
  [[ $# -gt 0 ]] || fail "$action needs ebml-jax's arguments after --."
  for source in "$data" "$weights"; do
    [[ -z $source || $source == gs://?* || -e $source ]] || $dry_run ||
      fail "Found no $source; give a file or folder of this machine, or a gs:// path."
  done
  if [[ " $*" == *" --config.data.path"[=\ ]* ]]; then
    [[ -z $data ]] || fail "--data sets data.path; leave out --config.data.path."
    [[ $action == run ]] || echo "Warning: new workers have only this checkout; --data=PATH brings the data." >&2
  fi
fi
if [[ ($action == run || $action == resume) && " $*" != *" --workdir"[=\ ]gs://* ]]; then
  fail "The workers' disks go with the slice, so $action needs --workdir=gs://BUCKET/RUN."
fi
checkout=$(dirname "$0")/..
installed=${XDG_STATE_HOME:-$HOME/.local/state}/ebml-jax/$project-$zone-$name.commit
if [[ $action == resume && -z $commit ]]; then
  [[ ! -f $installed ]] || commit=$(<"$installed")
  [[ -n $commit ]] || $dry_run || fail "This machine did not install $name; name the run's code with --commit."
fi
if [[ $action == install || $action == resume ]]; then
  # Its hash and its date.
  version=$(TZ=UTC git -C "$checkout" log -1 --format='%H %cd' --date=format-local:%Y-%m-%dT%H:%M:%SZ \
    --end-of-options "${commit:-HEAD}" --) || fail "This checkout has no commit ${commit:-HEAD}."
fi
place=(--zone="$zone" ${project:+--project="$project"})
describe=(gcloud compute tpus queued-resources describe "$name" "${place[@]}" "--format=value(state.state)")

scratch=$(mktemp -d) own_agent=false has_key=false
trap 'rm -rf "$scratch"; if $own_agent; then ssh-agent -k >/dev/null; fi' EXIT

usual_runtime() {
  case $type in
    v6e-*) echo v2-alpha-tpuv6e ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    *) echo tpu-ubuntu2204-base ;;
  esac
}

# gcloud reaches several workers at once only with its key in an agent.
add_key() {
  local key=$HOME/.ssh/google_compute_engine status=0
  if $has_key; then return; fi
  has_key=true
  if $dry_run; then quoted ssh-add "$key" && return; fi
  # The first connection makes the key.
  [[ -f $key ]] || gcloud compute tpus tpu-vm ssh "$name" "${place[@]}" --worker=0 --command=true
  ssh-add -l >/dev/null 2>&1 || status=$?
  if ((status == 2)); then # No agent runs.
    eval "$(ssh-agent -s)" >/dev/null
    own_agent=true
  fi
  ssh-add -T "$key.pub" 2>/dev/null || ssh-add "$key" ||
    echo "Warning: ssh-add did not take $key, so gcloud may stall." >&2
}

on_all_workers() {
  add_key
  run gcloud compute tpus tpu-vm ssh "$name" "${place[@]}" --worker=all --command="$1"
}

copy_to_all_workers() {
  add_key
  run gcloud compute tpus tpu-vm scp "$scratch/$1" "$name:$1" "${place[@]}" --worker=all
}

tell_workers() {
  on_all_workers "cd ebml-jax && $(quoted launch/tpu_worker.sh "$@")"
}

create_slice() {
  run gcloud compute tpus queued-resources create "$name" "${place[@]}" --node-id="$name" \
    --accelerator-type="$type" --runtime-version="${runtime:-$(usual_runtime)}" ${spot:+"$spot"}
  local state
  if $dry_run; then quoted "${describe[@]}" && return; fi
  while state=$("${describe[@]}") || fail "Cannot read the state of $name."; [[ $state != ACTIVE ]]; do
    [[ $state != FAILED && $state != SUSPENDED ]] || fail "The request for $name is $state; delete it and retry."
    echo "$name is $state."
    sleep 30
  done
}

install_package() {
  run git -C "$checkout" archive --prefix=ebml-jax/ --output="$scratch/ebml-jax.tar" "${version% *}"
  copy_to_all_workers ebml-jax.tar
  # The workers' own Python is older than JAX needs, so uv fetches one.
  on_all_workers "tar xf ebml-jax.tar && cd ebml-jax && python3 -m pip install --user --quiet uv \
&& python3 -m uv venv --seed --clear --python=3.12 \
&& python3 -m uv pip install --python=.venv --exclude-newer=${version#* } '.[tpu,gcs${extras:+,$extras}]'"
  $dry_run || { mkdir -p "$(dirname "$installed")" && echo "${version% *}" >"$installed"; }
}

# Copies the file or folder for the key data.KEY to every worker, and adds that key to `places`.
bring() {
  local key=$1 source=${2%/} base
  [[ ! -d $source ]] || source=$(CDPATH="" cd -- "$source" && pwd)
  base=${source##*/} # It is kept, since a suffix tells the format.
  if [[ $source == gs://* ]]; then
    tell_workers bring "$key" "$source"
  else
    run tar -chf "$scratch/ebml-jax-$key.tar" -C "$(dirname -- "$source")" "./$base"
    copy_to_all_workers "ebml-jax-$key.tar"
    tell_workers bring "$key" "../ebml-jax-$key.tar"
  fi
  places+=("--config.data.$key=brought/$key/$base")
}

run_job() {
  local places=() id
  id=$(date +%s)-$$ # Tells gcloud's retries from a new run.
  [[ -z $data ]] || bring path "$data"
  [[ -z $weights ]] || bring weights "$weights"
  $dry_run || echo "The job outlives this command: tpu.sh logs follows it again, and tpu.sh stop ends it." >&2
  tell_workers run "$id" .venv/bin/ebml-jax "$@" ${places[@]+"${places[@]}"} --config.runtime.cluster=true
}

delete_slice() {
  # A job that still runs saves first. A preempted slice has none.
  if $dry_run || [[ $("${describe[@]}" 2>/dev/null) == ACTIVE ]]; then
    tell_workers stop || echo "The job on $name, if any, did not end cleanly." >&2
  fi
  run gcloud compute tpus queued-resources delete "$name" "${place[@]}" --force --quiet
}

case $action in
  create) create_slice ;;
  install) install_package ;;
  run) run_job "$@" ;;
  logs | stop) tell_workers "$action" ;;
  delete) delete_slice ;;
  resume)
    delete_slice || echo "Could not delete $name; creating it all the same." >&2
    create_slice
    install_package
    run_job "$@"
    ;;
esac
