"""`target.*`: what a file in `yaml/hardware/` says of a kind of device."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveFloat

from verl_like.config.schema.base import Section, Strings

# Hydra reads NAME=false as a boolean.
Variable = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]


class TargetConfig(Section):
    device: Literal["cpu", "cuda"] | None = None
    """PyTorch's device API."""
    collectives: Literal["gloo", "nccl", "flagcx"] | None = None
    """The collective back end for that device."""
    ray_resource: Literal["CPU", "GPU"] | None = None
    """The Ray resource of which a worker takes one."""
    visible_devices: Strings = ()
    """The variables that list the devices that a process may use. The first that is set counts."""
    torch_build: str | None = None
    """A machine has this hardware only if this attribute of `torch.version` is set."""
    program: str | None = None
    """And only if this program is installed."""
    variable: str | None = None
    """`hardware=auto` takes this target only if this environment variable is 1."""
    env: dict[str, Variable | None] = {}
    """Variables for the workers and their engines, where your own environment has not set them."""
    forwarded_env: Strings = ()
    """Patterns of the variables that go from your shell to a cluster's workers, besides those above."""
    unwanted_env: Strings = ()
    """Variables that vendors' images set and that break training. The doctor reports them."""
    memory_gib: PositiveFloat | None = None
    """Plan for devices of this size. With it, a dry run needs no such device."""

    @property
    def variables(self) -> dict[str, str]:
        """`env`, without those that a null leaves out."""
        return {name: value for name, value in self.env.items() if value is not None}
