"""Admits and settles requests. It does no I/O: see `comporta.flow`."""
