"""How a run tells of its progress."""


class Progress:
    """Ignores everything. The command line has a subclass that draws a bar."""

    def stage(self, name: str, images: int | None, passes: float = 0) -> None:
        """A stage begins, which will finish this many images at up to so many passes each."""

    def passed(self, passes: int) -> None:
        """The model was called."""

    def finished(self, images: int) -> None:
        """Some images are done."""
