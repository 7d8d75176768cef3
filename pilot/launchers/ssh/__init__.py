"""Pilots on hosts that SSH reaches, and the tunnel from there to the store."""
