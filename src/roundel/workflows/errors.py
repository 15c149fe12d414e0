"""What a workflow's code, or its caller, may catch."""

from roundel.errors import RoundelError


class StepError(RoundelError):
    """A step raised. `kind` is the name of that exception's class, and `message` its text.

    The exception itself cannot be stored, so this stands for it, both when the step fails and when that failure is
    read from a checkpoint. Only the first time does it have the original as `__cause__`.
    """

    code = "step_failed"
    public = "A step of the workflow failed."

    def __init__(self, step: str, kind: str, message: str) -> None:
        super().__init__(step, kind, message)
        self.step = step
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return f"Step '{self.step}' raised {self.kind}: {self.message}"


class StepRefusedError(StepError):
    """A person refused a gated step, or declined to answer a question, or the time to answer ran out."""

    code = "step_refused"
    public = "A step of the workflow was refused."


class CheckpointError(RoundelError):
    """The saved steps of an unfinished workflow do not fit what its function does now."""

    code = "checkpoint_mismatch"
    status = 409
    public = "The workflow has changed since this turn began. Send a new message to start again."

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"The checkpoint does not fit the workflow: {problem}. Either the function has changed, or code outside "
            "its steps depends on the time, on chance or on the outside world. Restore the function to continue, or "
            "send a new message to start again."
        )
