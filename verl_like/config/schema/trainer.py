"""`trainer.*`"""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from verl_like.config.schema.base import OptionalCount, Section, as_list

Logger = Literal["console", "wandb", "tensorboard", "trackio", "mlflow"]
OUTPUT_FOLDERS = ("default_local_dir", "default_hdfs_dir", "rollout_data_dir", "validation_data_dir")


class TrainerConfig(Section):
    executor: Literal["auto", "local", "ray"] = "auto"
    """Where the workers run; `auto` takes Ray for more than one device, or inside a Ray cluster."""
    nnodes: PositiveInt = 1
    """Machines that train."""
    n_gpus_per_node: OptionalCount = None
    """Devices a machine that train; on CPUs, worker processes. Unset: all that are found, or one CPU worker."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds sampling, the data order and new adapters."""
    total_epochs: PositiveInt = 30
    """Passes over the data."""
    total_training_steps: OptionalCount = None
    """The run ends here or with the last epoch, whichever comes first."""
    project_name: str = "verl_like"
    """Part of the default folder."""
    experiment_name: str = "run"
    """Part of the default folder."""
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    """The run's folder."""
    default_hdfs_dir: str | None = None
    """An fsspec URL, such as `s3://bucket/run`, that takes the checkpoints and a copy of `final/`."""
    logger: Annotated[tuple[Logger, ...], BeforeValidator(as_list)] = ("console",)
    """Where metrics go besides `metrics.jsonl`: `console`, `wandb`, `tensorboard`, `trackio`, `mlflow`."""
    val_before_train: bool = True
    """Validate at step 0."""
    val_only: bool = False
    """Evaluate the model, or the folder's newest checkpoint of it, or `resume_from_path`, and stop."""
    test_freq: OptionalCount = None
    """Validate every this many steps. The last step always validates."""
    log_val_generations: Annotated[int, Field(ge=0)] = 0
    """Show this many validation replies: in trackers each time, and on the console the first and the last."""
    save_freq: OptionalCount = None
    """Keep a checkpoint every this many steps."""
    max_actor_ckpt_to_keep: OptionalCount = None
    """Keep only this many of them, and the best-validated one."""
    recovery_interval_s: PositiveFloat = 900
    """Whatever `save_freq` says, a rolling checkpoint is written this often."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """`auto` goes on from the folder's last checkpoint, and `disable` starts afresh."""
    resume_from_path: str | None = None
    """A `global_step_N` folder to start from, also under other settings."""
    rollout_data_dir: str | None = None
    """Write each step's responses to `<step>.jsonl` here."""
    validation_data_dir: str | None = None
    """Write each validation's responses to `<step>.jsonl` here."""
    stall_timeout_s: PositiveFloat = 3600
    """The longest wait for the next group, or for a call to the workers."""
    max_restarts: Annotated[int, Field(ge=0)] = 3
    """How often the workers are restarted after a failure, and how often each engine is replaced."""
    scale_up_timeout_s: PositiveFloat = 1200
    """The longest wait for the devices of a cluster that is still growing."""
