"""joblib and Snakemake run their studies in Slurm jobs."""

from tests.integrations.snakemake_runs import CONFIG, OUTPUTS, SNAKEMAKE, copy_study, outputs
from tests.support import eventually


def test_a_grid_search(on_login):
    on_login("""
        import joblib
        import pilot.integrations.joblib
        from tests.integrations.joblib_study import search

        with joblib.parallel_config(backend="loky"):
            expected = search(n_jobs=2)
        with start(resource="slurm", cores=2, memory="1G") as manager, joblib.parallel_config(backend="pilot"):
            assert search() == expected
            assert {unit.execution_locations[0].node for unit in manager.get_units()} <= {"n1", "n2", "n3"}
            with pytest.raises(ZeroDivisionError):
                joblib.Parallel()([joblib.delayed(divmod)(1, 0), joblib.delayed(time.sleep)(600)])
            assert manager.get_units()[-1].state == CANCELED
    """)


def test_a_snakemake_workflow_in_a_job_of_the_size_that_it_needs(cluster, on_login, tmp_path):
    folder = copy_study(tmp_path / "study")
    options = ["--executor", "pilot", "--jobs", "10", "--pilot-resource", "slurm", "--pilot-session", "study"]
    cluster.run("login", *SNAKEMAKE, *options, "--max-threads", "2", *CONFIG, cwd=folder, timeout=170)
    assert outputs(folder) == OUTPUTS
    on_login("""
        (manager,) = Session("managed", uid="study").get_unit_managers()
        job, *others = manager.get_pilots()
        assert not others, [(each.description, each.reason) for each in (job, *others)]
        assert manager.counts() == {DONE: 6} and job.state in FINAL
        assert (job.description.cores, job.description.memory) == (2, 2 * 10**9)
        assert {unit.execution_locations[0].node for unit in manager.get_units()} <= {"n1", "n2", "n3"}
    """)


def test_snakemake_reports_a_refused_job_and_ctrl_c_ends_a_running_one(cluster, on_login, tmp_path):
    (tmp_path / "Snakefile").write_text('rule slow:\n  output: "never"\n  shell: "touch started; sleep 600"\n')
    on_login(f"""
        command = [*{SNAKEMAKE}, "--executor", "pilot", "--jobs", "1", "--pilot-resource", "slurm"]
        refused = subprocess.run([*command, "--pilot-queue", "absent"], capture_output=True, text=True)
        assert refused.returncode == 1 and "Error in rule slow" in refused.stderr, refused.stderr
        assert "partition" in refused.stderr, refused.stderr

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with subprocess.Popen([*command, "--pilot-session", "stopped"]) as snakemake:
            eventually(lambda: os.path.exists("started"), 120)
            snakemake.send_signal(signal.SIGINT)
        assert Session("managed", uid="stopped").get_unit_managers()[0].counts() == {{CANCELED: 1}}
    """)
    eventually(lambda: not cluster.jobs())
