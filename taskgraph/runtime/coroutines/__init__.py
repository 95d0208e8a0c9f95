"""asyncio on a runtime: tasks that are awaited, and the asynchronous forms of `stream` and `close`."""
