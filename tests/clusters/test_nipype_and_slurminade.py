"""The studies of tests/integrations, in one Slurm job each."""

from functools import partial

from tests.integrations.studies import files_of_own_runner, study


def test_a_nipype_study_gives_on_slurm_what_multiproc_gives(cluster, tmp_path):
    found = study("nipype", {"resource": "slurm", "nodes": 2}, tmp_path, partial(cluster.run, "login", timeout=170))
    assert found["files"] == files_of_own_runner("nipype")
    assert len(found["units"]) == 18 and {host for _, host in found["units"]} <= {"n1", "n2", "n3"}


def test_a_slurminade_study_gives_on_slurm_what_its_own_runner_gives(cluster, tmp_path):
    found = study("slurminade", {"resource": "slurm", "nodes": 2}, tmp_path, partial(cluster.run, "login", timeout=170))
    assert found["files"] == files_of_own_runner("slurminade")
    assert [name for name, state, _ in found["units"] if state != "Done"] == ["slurminade:crash"]
    assert len(found["units"]) == 11 and {host for *_, host in found["units"]} <= {"n1", "n2", "n3"}


def test_nipype_nodes_are_fitted_to_a_job_whose_size_is_known_only_once_it_runs(on_login):
    on_login("""
        from nipype import Function, Node, Workflow
        from pilot.integrations.nipype import PilotPlugin

        def devices(use_gpu):
            import os
            return os.environ["CUDA_VISIBLE_DEVICES"]

        def run(name, **plugin_args):
            workflow = Workflow(name, base_dir=".")
            node = Node(Function(function=devices), "large", n_procs=64, mem_gb=100)
            node.inputs.use_gpu = True
            workflow.add_nodes([node])
            return [*workflow.run(plugin=PilotPlugin(plugin_args))][0].result.outputs.out

        with start(resource="slurm", nodes=1, gpus=2, max_pilots=1) as manager:
            assert manager.node_sizes() == [{"cores": None, "memory": None, "gpus": 2, "slots_per_gpu": 1}]
            assert run("cut", raise_insufficient=False, ngpuproc=2) in ("0", "1")
            assert manager.node_sizes() == [{"cores": 4, "memory": 2000 << 20, "gpus": 2, "slots_per_gpu": 1}]
            booked = manager.get_units()[0].description
            assert (booked.cores, booked.memory, booked.gpus) == (4, 2000 << 20, 1)
            with pytest.raises(RuntimeError, match="Insufficient resources available for job refused.large"):
                run("refused")
    """)
