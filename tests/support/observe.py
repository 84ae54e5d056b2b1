"""Ways to watch a training step from inside a rank."""

from torch.utils._python_dispatch import TorchDispatchMode


def warm_step(mpu, job):
    """Start the job and take one step. Return the session, and a function that takes another."""
    session = job.start(mpu)

    def step():
        return session.trainer.train_step(session.data.train.load)

    step()
    return session, step


class OperatorObserver(TorchDispatchMode):
    """Calls `observe(name, result)` after each of torch's operators."""

    def __init__(self, observe):
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.observe(function.__name__.split(".")[0], result)
        return result
