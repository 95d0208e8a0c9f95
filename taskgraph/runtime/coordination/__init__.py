"""How tasks reach devices: routing when a plan is first run, and then one coordinator thread for each runtime."""
