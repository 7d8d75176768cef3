from tests.test_examples import check_rounds, example


def test_the_replica_exchange_example_runs_unchanged_on_slurm(cluster, tmp_path):
    command = ["env", "PILOT_DB_URL=managed", *example("replica_exchange", "slurm", 2)]
    check_rounds(cluster.run("login", *command, cwd=tmp_path, timeout=170))
