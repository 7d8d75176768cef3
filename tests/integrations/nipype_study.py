"""A nipype user's script: `python nipype_study.py RUNNER` prints a digest of each result in its folder.

RUNNER is "MultiProc", or a JSON object of the arguments of `pilot.start`. Its interfaces stand in the script itself.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import nibabel
import numpy as np
from nipype import DataSink, Function, IdentityInterface, JoinNode, MapNode, Node, SelectFiles, Workflow, config
from nipype.algorithms.confounds import TSNR
from nipype.algorithms.misc import Gunzip
from nipype.interfaces.base import (
    BaseInterfaceInputSpec,
    CommandLine,
    CommandLineInputSpec,
    File,
    OutputMultiObject,
    SimpleInterface,
    TraitedSpec,
    traits,
)
from nipype.interfaces.image import Reorient
from scipy.ndimage import gaussian_filter

SUBJECTS = ["01", "02"]
MODE = "nearest"


class SmoothInputs(BaseInterfaceInputSpec):
    in_file = File(exists=True, mandatory=True)
    sigma = traits.Range(0.0, 5.0, 1.0, usedefault=True)
    passes = traits.Enum(2, 1, usedefault=True)


class OneFile(TraitedSpec):
    out_file = File(exists=True)


class SmoothOutputs(OneFile):
    shape = OutputMultiObject(traits.List(traits.Int))  # Pickling this trait in the ordinary way is a crash.


class Smooth(SimpleInterface):
    input_spec, output_spec = SmoothInputs, SmoothOutputs

    def _run_interface(self, runtime):
        data = (image := nibabel.load(self.inputs.in_file)).get_fdata()
        for _ in range(self.inputs.passes):
            data = gaussian_filter(data, self.inputs.sigma, mode=MODE)
        self._results["out_file"] = path = os.path.join(runtime.cwd, "smooth.nii")
        nibabel.Nifti1Image(data, image.affine).to_filename(path)
        self._results["shape"] = [list(data.shape)]
        return runtime


class ChecksumInputs(CommandLineInputSpec):
    in_file = File(exists=True, argstr="< %s", position=0)
    out_file = File(argstr="> %s", position=1, name_source="in_file", name_template="%s.md5", keep_extension=False)


class Checksum(CommandLine):
    _cmd, input_spec, output_spec = "md5sum", ChecksumInputs, OneFile


def tabulate(images):
    import os

    import nibabel

    with open("means.txt", "w") as file:
        print([[nibabel.load(each).get_fdata().mean() for each in subject] for subject in images], file=file)
    return os.path.abspath("means.txt")


def write_scans(folder):
    for subject in SUBJECTS:
        if not (path := folder / f"sub-{subject}.nii.gz").exists():
            data = np.random.default_rng(int(subject)).normal(100, 5, (6, 7, 8, 10))
            nibabel.Nifti1Image(data, np.diag([-2.0, 2, 2, 1])).to_filename(path)


def study(folder):
    subjects = Node(IdentityInterface(["subject"]), "subjects", iterables=("subject", SUBJECTS))
    scans = SelectFiles({"scan": "sub-{subject}.nii.gz"}, base_directory=str(folder))
    scans = Node(scans, "scans", run_without_submitting=True)
    unzip, reorient = Node(Gunzip(), "unzip"), Node(Reorient(orientation="RAS"), "reorient")
    tsnr = Node(TSNR(tsnr_file="tsnr.nii"), "tsnr", n_procs=2, mem_gb=0.3)
    smooth = MapNode(Smooth(sigma=1.0), "sigma", "smooth")
    smooth.inputs.sigma = [0.5, 1.5]
    checksum = Node(Checksum(), "checksum")
    table = JoinNode(Function(function=tabulate), "table", joinsource="subjects", joinfield="images")
    sink, group = (Node(DataSink(base_directory=str(folder / "out")), name) for name in ("sink", "group"))
    workflow = Workflow("study", base_dir=str(folder / "work"))
    workflow.connect(
        [
            (subjects, scans, [("subject", "subject")]),
            (scans, unzip, [("scan", "in_file")]),
            (unzip, reorient, [("out_file", "in_file")]),
            (reorient, tsnr, [("out_file", "in_file")]),
            (tsnr, smooth, [("tsnr_file", "in_file")]),
            (tsnr, checksum, [("tsnr_file", "in_file")]),
            (smooth, table, [("out_file", "images")]),
            (smooth, sink, [("out_file", "smooth")]),
            (checksum, sink, [("out_file", "checksum")]),
            (table, group, [("out", "table")]),
        ]
    )
    return workflow


def main(runner, folder):
    config.set("execution", "remove_unnecessary_outputs", False)
    config.set("execution", "poll_sleep_duration", "0.05")
    write_scans(folder)
    ran = []
    if runner == "MultiProc":
        graph = study(folder).run(plugin="MultiProc", plugin_args={"n_procs": 2})
    else:
        import pilot
        from pilot.integrations.nipype import PilotPlugin

        with pilot.start(**json.loads(runner)) as manager:
            graph = study(folder).run(plugin=PilotPlugin(plugin_args={"status_callback": lambda *_: None}))
            ran = [(each.name, each.execution_locations[0].node) for each in manager.get_units()]
    assert [node.result.outputs.shape for node in graph if node.name == "smooth"] == [[[6, 7, 8]] * 2] * 2
    files = sorted(path for path in (folder / "out").rglob("*") if path.is_file())
    digests = {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    print(json.dumps({"files": digests, "units": ran}))


if __name__ == "__main__":
    main(sys.argv[1], Path.cwd())
