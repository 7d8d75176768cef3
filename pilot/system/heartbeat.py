"""How long silence lasts before it counts as death, and how often the living speak. In seconds."""

import os

LEASE = float(os.environ.get("PILOT_LEASE") or 20)
HEARTBEAT_INTERVAL = min(2.0, LEASE / 8)
