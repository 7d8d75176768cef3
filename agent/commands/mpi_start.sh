# Starts an MPI unit's ranks in the way that suits its library. mpi.py sets the `pilot_` variables and sources this.
# The arguments are the words that run mpi_rank.sh, and then the unit's own.

# mpiexec takes words such as ":" and "-mca" for its own wherever they stand, so the unit's get a "+" in front.
pilot_words=("${@:pilot_rank_words+1}")
set -- "${@:1:pilot_rank_words}" "${pilot_words[@]/#/+}"

if [ -n "$pilot_own_line" ]; then
  PILOT_MPICH_HAS_PMIX=perhaps exec "${pilot_own_line[@]}" "$@"
fi

# Sets `pilot_library` to open or mpich, and `pilot_mpiexec` to that library's own, as far as they can be found.
pilot_find_library() {
  local path linked file candidate kind candidates=()
  path=$(type -P -- "$pilot_program")
  linked=$(ldd "$path" 2>/dev/null)
  file=$(grep -Eom1 '/[^ ]*/libmpi(ch|_cray|_gnu[_0-9]*|_intel|_nvidia|_amd)?\.so' <<<"$linked")
  if [ -n "$file" ]; then
    [[ $linked = *libopen-pal* ]] && pilot_library=open || pilot_library=mpich
    [[ $pilot_library = mpich && $linked = *libpmix* ]] && export PILOT_MPICH_HAS_PMIX=yes
    [[ $file =~ ^(/usr)?/lib(64)?/[^/]*$ ]] || candidates+=("${file%/*}/../bin/mpiexec")
  fi
  # An interpreter that is named by its path may belong to an environment with an MPI of its own.
  [[ -z $path || :$PATH: = *:"${path%/*}":* ]] || candidates+=("${path%/*}/mpiexec")
  for candidate in "${candidates[@]}" mpiexec mpiexec.openmpi mpiexec.mpich; do
    candidate=$(type -P -- "$candidate") || continue
    case $("$candidate" --version 2>&1 </dev/null) in
      *"Open MPI"* | *OpenRTE*) kind=open ;;
      *HYDRA* | *"Intel(R) MPI"*) kind=mpich ;;
      *) kind=other ;;
    esac
    if [[ -z $pilot_library || $pilot_library = "$kind" || $kind = other ]]; then
      pilot_mpiexec=$candidate pilot_mpiexec_kind=$kind
      [ $kind = other ] || pilot_library=$kind
      return
    fi
  done
}

# mpiexec would spread the ranks over any job that it finds itself in. mpi_rank.sh brings these variables back.
# Newer versions of Slurm also tell Hydra, the mpiexec of MPICH and Intel MPI, to start its daemons with srun.
pilot_hide_job() {
  local name
  for name in ${!SLURM@} ${!PBS_@} ${!LSB_@} ${!PE_HOSTFILE@} ${!SGE_ROOT@} \
    ${!HYDRA_BOOTSTRAP@} ${!HYDRA_LAUNCHER@} ${!I_MPI_HYDRA_BOOTSTRAP@}; do
    export "PILOT_HIDDEN_$name=${!name}"
    unset "$name"
  done
}

pilot_library='' pilot_mpiexec='' pilot_mpiexec_kind=''
pilot_find_library
if [[ -n $pilot_mpiexec && ${#pilot_places[@]} = 1 && ($pilot_mpiexec_kind != other || -z $pilot_system_line) ]]; then
  pilot_hide_job
  exec "$pilot_mpiexec" -n "$pilot_ranks" "$@"
fi

if [ -n "$pilot_system_line" ]; then
  case $pilot_library$PILOT_MPICH_HAS_PMIX in
    open | mpichyes) pilot_kind=pmix ;;
    mpich) pilot_kind=pmi2 ;;
    *) pilot_kind='' ;;
  esac
  # A vendor's own type, or a particular version of the right one, is kept.
  pilot_default_kind=${SLURM_MPI_TYPE:-$pilot_default_kind}
  if [[ -z $pilot_kind || $pilot_default_kind = "$pilot_kind"* || $pilot_default_kind = cray* ]]; then
    if [[ -z $pilot_kind && $pilot_ranks != 1 ]] && mkdir "${pilot_remote%/*}/said" 2>/dev/null; then
      echo "Pilot cannot tell which MPI library a unit uses, so srun starts it with the PMI type" \
        "$pilot_default_kind. \`pilot doctor --on\` tries that out, and SLURM_MPI_TYPE sets another." |
        tee -a "${pilot_remote%/*}/../agent.log" >&2
    fi
    exec "${pilot_system_line[@]}" "$@"
  elif [[ " ${pilot_kinds[*]} " = *" $pilot_kind "* ]]; then
    exec "${pilot_system_line[@]}" --mpi=$pilot_kind "$@"
  fi
fi

if [[ -n $pilot_remote && $pilot_mpiexec_kind =~ open|mpich ]]; then
  pilot_hide_job
  pilot_hosts=$(IFS=,; echo "${pilot_places[*]}")
  PATH=$PATH:${pilot_remote%/*} pilot_remote=${pilot_remote##*/} # Both libraries would split a path at its spaces.
  if [ "$pilot_mpiexec_kind" = mpich ]; then
    exec "$pilot_mpiexec" -launcher rsh -launcher-exec "$pilot_remote" -hosts "$pilot_hosts" -n "$pilot_ranks" "$@"
  fi
  export {OMPI_MCA_plm_rsh,PRTE_MCA_plm_ssh}_agent=$pilot_remote
  # A daemon that detached itself would be ended with its task.
  export {OMPI_MCA_plm_rsh,PRTE_MCA_plm_ssh}_no_tree_spawn=1 {OMPI_MCA_orte,PRTE_MCA_prte}_leave_session_attached=1
  exec "$pilot_mpiexec" --host "$pilot_hosts" --map-by slot -n "$pilot_ranks" "$@"
fi

echo "Pilot found no mpiexec of Open MPI, MPICH or Intel MPI for $pilot_program." \
  "Put it on PATH, for example in pre_exec, or set mpi_launch." >&2
exit 127
