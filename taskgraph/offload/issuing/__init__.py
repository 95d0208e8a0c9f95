"""Work in flight on the devices. The `issuer` owns every `batch` from its start to its end, and alone starts jobs,
but for the brief tapes that `inline` plays.

`write_back` makes the batches that only bring data to the host, and `residency` decides how long replicas stay.
"""
