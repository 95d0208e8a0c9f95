"""A file says how long its tasks take, but not what they do. So a loaded task does nothing, at once."""


class Placeholder:
    """The function of a loaded task. `title` is what the file calls the work, if anything: a label, or a program."""

    def __init__(self, title: str = "") -> None:
        self.title = title
        self.__name__ = title or "task"

    def __call__(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"Placeholder({self.title!r})"
