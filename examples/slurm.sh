#!/bin/bash
# RLOO on two machines of eight GPUs. Submit it again, and the run carries on.
#
#   sbatch examples/slurm.sh rloo --model meta-llama/Llama-3.1-70B-Instruct --lora-rank 16 \
#       --data prompts.jsonl --reward rewards.py:correct --output /shared/runs/rloo
#
# The model, the data and --output must be where all machines see them.
#
#SBATCH --job-name=snugfit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Fifteen minutes must be enough to end a step and to save.
#SBATCH --signal=USR1@900
set -euo pipefail

if [[ ${1:-} != --one-machine ]]; then
    leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    # As text, since Slurm keeps its copy of this script on the first machine only.
    exec srun bash -c "$(<"$0")" slurm.sh --one-machine "$leader" "$@"
fi
leader=$2
shift 2

# Some clusters signal every process of a job. torchrun would die of that, unless it inherits this.
trap '' USR1
torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
    --nproc-per-node "$SLURM_GPUS_ON_NODE" --master-addr "$leader" --master-port 29500 \
    -m snugfit train "$@" &
launcher=$!

# Straight to the ranks: after a signal of its own, torchrun gives them only 30 s to save.
trap 'pkill -USR1 -P "$launcher" || true' USR1
while kill -0 "$launcher" 2>/dev/null; do
    wait "$launcher" || true # the trap cuts a wait short
done
wait "$launcher"
