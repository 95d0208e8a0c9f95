"""Where arrays' values are: the directory of valid copies, each device's pool, and what to evict.

All of it belongs to the coordinator thread. It keeps the books, and starts no copies itself.
"""
