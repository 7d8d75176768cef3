# Becomes one rank of an MPI unit. The arguments are the GPU variable, the number of ranks, "cores/GPUs/host" for each
# rank, and the program's words, each with a "+" in front.

pilot_rank=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${PMIX_RANK:-${PMI_ID:-${PALS_RANKID:-$SLURM_PROCID}}}}}
[ -n "$pilot_rank" ] || { echo "mpi_launch gave this process no rank" >&2; exit 1; }
pilot_share=${*:pilot_rank+3:1}
pilot_cores=${pilot_share%%/*} pilot_host=${pilot_share##*/} pilot_gpus=${pilot_share#*/}
if [[ -n $pilot_host && $pilot_host != "$(uname -n)" ]]; then
  echo "Rank $pilot_rank was started on $(uname -n), but its cores and GPUs are on $pilot_host." >&2
  exit 1
fi

# A library that finds no process manager of its kind runs as rank 0 of 1, in silence. These settings make it fail.
if (($2 > 1)); then
  if [ -z "$PMIX_NAMESPACE" ]; then
    export OMPI_MCA_accelerator=not_launched_for_open_mpi # Only version 5 has this. Under srun, version 4 may use PMI-2.
    [ -n "$OMPI_COMM_WORLD_RANK$PALS_RANKID" ] || [[ -n $SLURM_PROCID && -z $MPI_LOCALRANKID ]] ||
      export OMPI_MCA_pml=not_launched_for_open_mpi
  fi
  pilot_manager=$PMI_FD$PMI_PORT$PMI_CONTROL_PORT$PALS_RANKID${SLURM_PROCID:+$I_MPI_PMI_LIBRARY}
  [ -n "$pilot_manager${PMIX_NAMESPACE:+$PILOT_MPICH_HAS_PMIX}" ] || export MPIR_CVAR_NOLOCAL=not_launched_for_mpich
fi

for pilot_name in ${!PILOT_HIDDEN_@}; do
  pilot_plain=${pilot_name#PILOT_HIDDEN_}
  [ -n "${!pilot_plain+set}" ] || export "$pilot_plain=${!pilot_name}"
  unset "$pilot_name"
done
unset CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL PILOT_MPICH_HAS_PMIX
export "$1=${pilot_gpus%/*}" PILOT_RANK=$pilot_rank
shift $(($2 + 2))
[ -z "$pilot_cores" ] || taskset -pc "$pilot_cores" $$ >/dev/null
exec -- "${@#+}"
