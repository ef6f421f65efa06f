"""The warning of the `torch.compile` back end. It lies apart so that naming it does not import PyTorch."""


class FallbackWarning(UserWarning):
    """Part of a model runs in PyTorch instead of einfuse. The message says which, and why."""
