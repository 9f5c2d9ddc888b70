"""The gateway: the ASGI middleware around a streaming proxy."""
