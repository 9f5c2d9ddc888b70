"""Step 5: the body, the idempotency key, the application's answer and its cost."""
