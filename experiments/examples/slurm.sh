#!/usr/bin/env bash
# Usage: sbatch slurm.sh CONFIG [KEY=VALUE]...    from a folder that all nodes share, with trainkit on the PATH.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

name="job$SLURM_JOB_ID" # a requeued job keeps its id
show() { trainkit show "${name}_seed" --json 2>/dev/null | python -c "import json, sys; run = json.load(sys.stdin); print($1)"; }
state() { show 'run.get("state")'; }
saved() { show '[one["step"] for one in run.get("generations", [])]'; }

if [ "$(state)" = None ]; then
  work=(run "$@" "name=$name")
else
  work=(resume "${name}_seed")
fi

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
ranks=${SLURM_GPUS_ON_NODE:-1} cpus=${SLURM_CPUS_PER_TASK:-1} before=$(saved)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(((cpus + ranks - 1) / ranks))}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100 # seconds for the save, of the 120 above. By default torchrun allows 30.
srun --cpus-per-task "$cpus" torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$ranks" \
  --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" -m trainkit "${work[@]}"

# SLURM requeues a pre-empted job by itself. A run paused by the time limit's warning has to ask.
# So `trainkit pause` also leads to a requeue: to stop for good, use scancel.
case "$(state)" in
  completed) ;;
  paused) scontrol requeue "$SLURM_JOB_ID" ;;
  # It was killed, perhaps in that save. A job that saved nothing new would only fail again.
  interrupted) [ "$(saved)" != "$before" ] && scontrol requeue "$SLURM_JOB_ID" ;;
  *) exit 1 ;;
esac
