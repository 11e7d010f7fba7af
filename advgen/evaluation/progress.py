"""How a run tells of its progress."""


class Progress:
    """Ignores everything. The command line has a subclass that draws a bar."""

    def stage(self, name: str, images: int | None) -> None:
        """A stage begins, which will finish this many images, if that is known."""

    def passed(self, passes: int) -> None:
        """The model was called."""

    def finished(self, images: int) -> None:
        """Some images are done."""
