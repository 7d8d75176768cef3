"""Adapters that run other tools' work as units. Each needs the extra of its name, and uses only public names."""
