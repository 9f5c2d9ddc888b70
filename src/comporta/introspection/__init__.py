"""What the middleware reads from the application that it wraps. No framework is imported for it."""
