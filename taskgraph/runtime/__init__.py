"""Running plans: the runtime, its runs, and the coordinator of devices."""
