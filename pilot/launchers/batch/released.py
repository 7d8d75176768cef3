"""The first release's Slurm job script. A cluster may still have that release, and its service may still run."""

SYSTEM = "Slurm"
NODES, END, MPI = "PILOT_SLURM_NODES", "PILOT_SLURM_END", "PILOT_SLURM_MPI"
PROLOGUE = r"""export PILOT_SLURM_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd,)
export PILOT_SLURM_END=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s timeout 30 squeue -h -j "$SLURM_JOB_ID" -o %e)}
export PILOT_SLURM_MPI=$SLURM_MPI_TYPE
if [ -z "$PILOT_SLURM_MPI" ] && timeout 30 scontrol show config | grep -Eq '^MpiDefault *= *(none|\(null\))'; then
  srun --mpi=list 2>&1 | grep -qw pmix && PILOT_SLURM_MPI=pmix
fi
unset ${!SLURM_NTASKS@} ${!SLURM_STEP@} ${!SLURM_CPU_BIND@} SLURM_NPROCS SLURM_DISTRIBUTION
unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK
unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | wc -l)"""
# One agent on each node, with all that the job has there. Without --overlap no other step could start.
AGENT_STEP = (
    'srun --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --overlap --whole --cpu-bind=none --mpi=none '
    "--kill-on-bad-exit --wait=0 --export=ALL --input=none"
)
