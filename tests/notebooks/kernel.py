"""Drives a real Jupyter kernel, as a notebook's front end does."""

import ast
import os
import queue
import textwrap
from dataclasses import dataclass

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

_TIMEOUT = 120


@dataclass
class Cell:
    """What the notebook shows below a cell."""

    stdout: str = ""
    stderr: str = ""
    value: str | None = None
    error: str | None = None
    traceback: str = ""
    done: bool = False


class Kernel:
    def __init__(self, folder):
        self._manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # This leaves only the kernel of this interpreter.
            transport="ipc",
            ip=os.path.join(os.environ["PILOT_HOME"], "kernel"),
            connection_file=os.path.join(os.environ["PILOT_HOME"], "kernel.json"),
        )
        environment = os.environ | {"IPYTHONDIR": os.path.join(os.environ["PILOT_HOME"], "ipython")}
        self._manager.start_kernel(cwd=str(folder), env=environment)
        self._cells = {}
        self._connect()

    def _connect(self):
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(_TIMEOUT)

    def begin(self, source):
        """Start to run a cell, and return it at once."""
        cell = self._cells[self._client.execute(textwrap.dedent(source), stop_on_error=False)] = Cell()
        return cell

    def read_until(self, condition):
        while not condition():
            try:
                message = self._client.get_iopub_msg(timeout=_TIMEOUT)
            except queue.Empty:
                raise AssertionError(f"The kernel is silent. Its cells are {list(self._cells.values())}") from None
            cell, content = self._cells.get(message["parent_header"].get("msg_id"), Cell()), message["content"]
            match message["msg_type"]:
                case "stream":
                    setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
                case "execute_result":
                    cell.value = content["data"]["text/plain"]
                case "error":
                    cell.error = f"{content['ename']}: {content['evalue']}"
                    cell.traceback = "\n".join(content["traceback"])
                case "status":
                    cell.done = content["execution_state"] == "idle"

    def finish(self, cell):
        self.read_until(lambda: cell.done)
        return cell

    def run(self, source):
        """Run a cell that must succeed."""
        cell = self.finish(self.begin(source))
        assert cell.error is None, cell
        return cell

    def value(self, source):
        """The literal that a cell ends with."""
        return ast.literal_eval(self.run(source).value)

    def interrupt(self):
        self._manager.interrupt_kernel()

    def restart(self):
        self._client.stop_channels()
        self._manager.restart_kernel()
        self._connect()

    def stop(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
