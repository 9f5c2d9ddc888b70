"""Accounts and their API keys: one piece of logic behind the commands, the admin API and Python."""
