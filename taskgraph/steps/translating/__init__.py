"""`@tg.kernel`: from the source of Python loops to statements."""
