"""Restarts a released service whose files were replaced by an upgrade.

That service imports this module for its first transfer. It cannot load the present code, and the unit would wait for
ever. So it exits, and its supervisor starts the present service, which takes over as after any other exit.
"""

import os
import sys

if hasattr(sys.modules.get("pilot.service.loop"), "Service"):  # only the release defines it there
    os._exit(os.EX_TEMPFAIL)
