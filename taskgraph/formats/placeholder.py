"""The function of a task loaded from a file, which says how long the task takes but not what it does."""


class Placeholder:
    """Does nothing. `title` is what the file calls the work, if anything: a label, or a program."""

    def __init__(self, title: str = "") -> None:
        self.title = title
        self.__name__ = title or "task"

    def __call__(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"Placeholder({self.title!r})"
