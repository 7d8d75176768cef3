"""Squares each number in a Function node of its own."""

import json
import sys

from nipype import Function, Node, Workflow


def square(n):
    return n * n


def main(runner: str, steps: int) -> None:
    workflow = Workflow("steps", base_dir=".")
    node = Node(Function(function=square), "square", iterables=("n", range(steps)))
    workflow.add_nodes([node])
    if runner == "Pilot":
        from pilot.integrations.nipype import PilotPlugin

        graph = workflow.run(plugin=PilotPlugin({"n_procs": 2}))
    else:
        if runner != "MultiProc":
            workflow.config["execution"]["poll_sleep_duration"] = 0.01
        graph = workflow.run(plugin="MultiProc", plugin_args={"n_procs": 2})
    print(json.dumps([each.result.outputs.out for each in sorted(graph, key=lambda each: each.inputs.n)]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
