"""The programs that contenders run, each written once so that all of them run the same one."""
