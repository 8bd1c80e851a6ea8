"""Persistence: the bundle, run and state formats, the change log, and the catalog that replaying the log gives."""
