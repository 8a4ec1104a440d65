#!/bin/bash
# torchtitan under trainkeep. Give the output directory, then your usual command:
#
#   examples/torchtitan.sh /ckpt/llama srun torchrun ... -m torchtitan.train --module M --config C
#
# Since 0.4 the recipe must have a checkpointer. Earlier releases take other flags, and are known by
# any of those in the command, such as --job.config_file or --checkpoint.interval.
#
# By itself torchtitan loads the highest step-N in its folder, tainted or not.
set -euo pipefail
output=$(realpath -m "${1:?usage: torchtitan.sh OUTPUT_DIR COMMAND...}")
shift

if [[ -z ${TRAINKEEP_ATTEMPT:-} ]]; then
    exec trainkeep run --checkpoint-dir "$output" --watch -- bash "$0" "$output" "$@"
fi

refuse() { echo "torchtitan.sh: $1" >&2; exit 2; }

# Not the directory itself: torchtitan 0.2 ignores initial_load_path if its folder exists.
folder=$output/checkpoint
step=$TRAINKEEP_RESUME_STEP
if [[ -n $TRAINKEEP_RESUME_FROM ]]; then
    folder=$(dirname "$TRAINKEEP_RESUME_FROM")
    [[ $TRAINKEEP_RESUME_FROM == "$folder/step-$step" && $folder/ == "$output"/* ]] ||
        refuse "torchtitan resumes only from its own folder: copy $TRAINKEEP_RESUME_FROM there"
elif [[ -d $output && $(find "$output" -maxdepth 3 -path '*/step-*/.metadata') ]]; then
    refuse "torchtitan would load a checkpoint in $output: use an empty directory"
fi

dotted=' --(job|model|training|optimizer|parallelism|metrics|checkpoint)\.'
if [[ " $*" =~ $dotted ]]; then
    # Its own rotation keeps the highest steps, which after a rollback are the tainted ones.
    exec "$@" --checkpoint.enable --checkpoint.folder "$folder" --checkpoint.keep_latest_k 0 \
        ${step:+--checkpoint.load_step "$step"}
fi
[[ $folder != "$output" ]] || refuse "torchtitan 0.4 looks in $output/checkpoint: see trainkeep relocate"
exec "$@" --output-dir "$output" ${step:+--resume-step "$step"}
