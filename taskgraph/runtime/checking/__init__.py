"""`check=True`: finding the tasks that use data in a way their marks don't say."""
