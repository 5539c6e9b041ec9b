#!/usr/bin/env bash
# Usage: sbatch slurm.sh CONFIG [KEY=VALUE]...    from a folder that all nodes share, with trainkit on the PATH.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

name="job$SLURM_JOB_ID" # a requeued job keeps its id
state() { trainkit show "${name}_seed" --json 2>/dev/null | python -c 'import json, sys; print(json.load(sys.stdin).get("state"))'; }

if [ "$(state)" = None ]; then
  work=(run "$@" "name=$name")
else
  work=(resume "${name}_seed")
fi

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" -m trainkit "${work[@]}"

# SLURM requeues a pre-empted job by itself. A run paused by the time limit's warning has to ask.
# So `trainkit pause` also leads to a requeue: to stop for good, use scancel.
case "$(state)" in
  completed) ;;
  paused) scontrol requeue "$SLURM_JOB_ID" ;;
  *) exit 1 ;;
esac
