"""Containers and nodes' own disks on Slurm, as a user who is not root."""

from tests.servers import apptainer


def test_commands_functions_and_ranks_run_in_containers(as_user, images):
    as_user(f"""
        def where():
            import only_here
            return only_here.WHERE, os.getuid(), os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"]

        box = {{"container": "{images}/python"}}
        os.environ.update(TMPDIR=os.getcwd(), PILOT_BOOKINGS=os.path.abspath("bookings"))
        open("words", "w").write("b\\na\\n")
        place = dict(nodes=2, gpus=4, runtime=5, scratch="$TMPDIR/mine", pre_bootstrap="PATH=$PATH:{apptainer.BIN}")
        with start(resource="slurm", **place) as manager:
            command = manager.submit_units(box | dict(
                command="sort words /etc/image >sorted.txt; id -u; pwd",
                scratch=True, input_staging="words", output_staging="*.txt > out/",
            ))
            function = manager.submit_units(box | dict(function=where, gpus=1))
            ranks = manager.submit_units(box | dict(
                command="echo $PILOT_RANK $(hostname) $CUDA_VISIBLE_DEVICES $(cat /etc/image)",
                mpi=True, cores=4, gpus=4,
            ))
            uid, folder = command.result(timeout=120).split()
            assert int(uid) == os.getuid() != 0 and "/mine/pilot-n" in folder
            assert open("out/sorted.txt").read() == "a\\nb\\npython\\n"
            found, uid, node, gpu = function.result(timeout=120)
            assert (found, uid, node[0]) == ("in the image", os.getuid(), "n") and gpu in ("0", "1")
            rows = sorted(line.split() for line in ranks.result(timeout=120).splitlines())
            assert [(row[0], row[3]) for row in rows] == [(rank, "python") for rank in "0123"], rows
            assert len({{(row[1], row[2]) for row in rows}}) == 4, rows
        eventually(lambda: not os.path.exists(os.path.dirname(folder)))
    """)
