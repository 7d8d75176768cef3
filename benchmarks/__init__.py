"""`make bench`: Pilot beside its peers, and Pilot at scale. docs/performance.md has the method."""
