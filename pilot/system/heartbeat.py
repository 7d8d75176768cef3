"""The seconds without a heartbeat after which a process counts as dead, and the seconds between heartbeats."""

import os

LEASE = float(os.environ.get("PILOT_LEASE") or 20)
HEARTBEAT_INTERVAL = min(2.0, LEASE / 8)
