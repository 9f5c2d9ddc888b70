"""The PostgreSQL store: lock, read, decide in Python, write."""

from comporta.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
