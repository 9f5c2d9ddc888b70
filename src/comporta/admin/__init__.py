"""The admin API, the metrics and the console, as one ASGI application."""

from comporta.admin.app import admin_app

__all__ = ["admin_app"]
