"""Copies, links and moves units' files, on one host or over SSH."""
