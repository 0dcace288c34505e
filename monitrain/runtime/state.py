"""`RunState`: how far a run has come, and whether its variables are fit to save."""


class RunState:
    """Changes through its own methods alone."""

    __slots__ = ("_has_stepped", "_partial_update", "_revision", "_step", "_stop_reason")

    def __init__(self) -> None:
        self._step = self._revision = 0
        self._stop_reason: str | None = None
        self._partial_update = self._has_stepped = False

    @property
    def step(self) -> int:
        """The global step."""
        return self._step

    @property
    def has_stepped(self) -> bool:
        """Whether this process has taken a step of the run."""
        return self._has_stepped

    @property
    def stop_reason(self) -> str | None:
        return self._stop_reason

    @property
    def partial_update(self) -> bool:
        """Whether a step may have updated some variables and not others. They must not be saved."""
        return self._partial_update

    @property
    def revision(self) -> int:
        """Grows whenever there is something new to save."""
        return self._revision

    def set_step(self, step: int) -> None:
        self._step = step

    def note_step_taken(self) -> None:
        self._has_stepped = True

    def note_change(self) -> None:
        self._revision += 1

    def request_stop(self, reason: str = "requested") -> None:
        """The first reason given stands."""
        self._stop_reason = self._stop_reason or reason

    def replace_stop_reason(self, reason: str | None) -> None:
        """For a recovery, and for the workers of a cluster, which all end with one reason."""
        self._stop_reason = reason

    def mark_partial_update(self) -> None:
        """Call it before an update starts, and when the variables can no longer be trusted."""
        self._partial_update = True

    def mark_consistent(self) -> None:
        """Call it when an update has finished or never began, and after a restore."""
        self._partial_update = False
