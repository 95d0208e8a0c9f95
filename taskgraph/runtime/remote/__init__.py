"""Running tasks on a cluster, where each is a pure call and each version of an array is a result."""
