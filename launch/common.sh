# shellcheck shell=bash
# What the TPU and Slurm scripts share.

dry_run=false

fail() {
  echo "Error: $*" >&2
  exit 2
}

# Prints its arguments as one line that any POSIX shell reads back as the same words.
quoted() {
  local word words=() mark="'\\''"
  for word in "$@"; do
    if [[ $word =~ ^[A-Za-z0-9_./:=,@%+-]+$ ]]; then words+=("$word"); else words+=("'${word//\'/$mark}'"); fi
  done
  echo "${words[*]}"
}

# Runs a command, or only prints it in a dry run.
run() {
  if $dry_run; then quoted "$@"; else "$@"; fi
}

# Prints the comment at the top of the calling script.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}
