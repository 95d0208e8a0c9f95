"""Work in flight on the devices. The `issuer` owns every `batch` from its start to its end, and alone calls executors,
but for the brief tapes that `inline` plays.

`transfers` makes the batches that only bring data to the host, and `residency` decides how long replicas stay.
"""
