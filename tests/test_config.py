import ast
import itertools
from pathlib import Path

import pydantic
import pytest

from verl_like.config import schema
from verl_like.config.load import BUILT_IN, expand_sweeps, load_config
from verl_like.config.plan import GIB, Device, Layout, ModelShape, Sharding
from verl_like.config.planner import plan_memory
from verl_like.config.render import hide_secrets, to_yaml
from verl_like.errors import ConfigError

REFERENCE = Path(__file__).parents[1] / "docs/settings.md"


def test_a_path_may_start_at_the_home_folder():
    config = load_config(["model.path=~/my model", "data.train_files=[~/a.csv,~/b.csv]", "data.system_prompt='a=~/b'"])
    assert (config.model.path, config.data.system_prompt) == ("~/my model", "a=~/b")
    assert config.data.train_files == ("~/a.csv", "~/b.csv")


def test_verls_spellings_and_every_form_of_override_set_a_key():
    config = load_config(
        [
            "+actor_rollout_ref.actor.grad_clip=0.5",
            "++actor_rollout_ref.rollout.n=3",
            "rollout.n=5",
            "rollout.top_k=-1",
            "data.train_files=['a.parquet', 'b.parquet']",
            "data.val_files=c.parquet",
            "data.gen_batch_size=${actor_rollout_ref.rollout.n}",
            "+reward.reward_kwargs.overlong_buffer_cfg.len=7",
            "trainer.experiment_name=2024",
            "algorithm.rollout_correction.rollout_rs_threshold=0.5_2",
        ]
    )
    assert (config.actor.optim.clip_grad, config.rollout.n, config.rollout.top_k) == (0.5, 5, None)
    assert (config.data.train_files, config.data.val_files) == (("a.parquet", "b.parquet"), ("c.parquet",))
    assert (config.data.gen_batch_size, config.reward_model.overlong_buffer.len) == (5, 7)
    assert config.trainer.default_local_dir == "checkpoints/verl_like/2024"
    assert config.algorithm.rollout_correction.rollout_rs_threshold == "0.5_2"
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.rollout.n = 2


def test_a_users_file_inherits_and_has_its_own_groups(tmp_path):
    (tmp_path / "size").mkdir()
    for name, n in [("small", 2), ("large", 16)]:
        (tmp_path / f"size/{name}.yaml").write_text(f"# @package _global_\nactor_rollout_ref: {{rollout: {{n: {n}}}}}")
    (tmp_path / "mine.yaml").write_text("defaults: [quickstart, {size: small}, _self_]\ndata: {train_batch_size: 3}")
    config = load_config(["size=large", "algorithm=dapo", "~actor.optim"], config_name="mine", config_dir=tmp_path)
    assert (config.rollout.n, config.data.train_batch_size, config.data.max_response_length) == (16, 3, 20)
    assert config.algorithm.filter_groups.enable and config.actor.optim.lr == 1e-6


@pytest.mark.parametrize("group", sorted(path.stem for path in BUILT_IN.glob("algorithm/*.yaml")))
def test_a_printed_config_loads_again(group, tmp_path):
    config = load_config([f"algorithm={group}", "model.override_config.a={b:1}"], config_name="quickstart")
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(config_name=str(tmp_path / "config.yaml")) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=1", r"Did you mean actor\.optim\.lr\?"),
        ("+trainer.sav_freq=1", r"Did you mean trainer\.save_freq\?"),
        ("rollout.n=many", r"rollout\.n='many' is not valid.*integer"),
        ("actor.optim.lr=nan", r"actor\.optim\.lr=nan is not valid"),
        ("algorithm.adv_estimator=grop", r"should be 'grpo', 'rloo'"),
        ("hardware=nvida", r"(?s)nvida.*metax"),
        ("algorithm=dapoo", r"(?s)dapoo.*dapo"),
        ("rollout.n=2,4", r"--multirun"),
        ("data.system_prompt=Why (not)?", r"quote"),
        ("data.seed=${nothing}", r"nothing"),
        ("reward_model.overlong_buffer.enable=true", r"overlong_buffer\.len=None"),
        ("async_training.max_lag=2", r"Set rollout\.n_gpus_per_node"),
        ("algorithm.rollout_correction.rollout_rs=seq_min_k1", r"no rule 'seq_min_k1'"),
        ("algorithm.rollout_correction.rollout_rs=token_k1", r"rollout_rs_threshold.*low_high"),
        ("trainer.resume_mode=resume_path", r"needs trainer\.resume_from_path"),
    ],
)
def test_a_bad_setting_is_explained(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config([override])


def test_sweeps_multiply():
    assert expand_sweeps(["a=1,2", "b=[3,4]", "c=range(2)"]) == [
        [f"a={a}", "b=[3,4]", f"c={c}"] for a in (1, 2) for c in (0, 1)
    ]


def test_only_secrets_are_hidden():
    shown = {"max_tokens": 5, "prompt_key": "q", "eos_token_id": 2, "url": "https://a.invalid/v1"}
    secret = dict.fromkeys(["api_key", "OPENAI_KEY", "hf_token", "token", "password", "Authorization"], "x")
    assert hide_secrets({"headers": [shown | secret]}) == {"headers": [shown | dict.fromkeys(secret, "<hidden>")]}


def test_the_planner_recomputes_and_refuses_only_as_memory_demands():
    seven_b = ModelShape(7_600_000_000, 7_600_000_000, 28, 3584, 3584, 512, 18944, 152064, 28)
    adapted = ModelShape(7_640_000_000, 40_000_000, 28, 3584, 3584, 512, 18944, 152064, 28)
    lora = load_config(["model.lora_rank=16", "data.max_response_length=2048"])

    def plan(config, shape, gib, *devices):
        return plan_memory(config, shape, Layout(Device("cuda", "GPU", gib * GIB, True), *devices), longest_prompt=500)

    with pytest.raises(ConfigError, match=r"take 127\.4 GiB.*LoRA"):
        plan(load_config(), seven_b, 80)
    roomy, tight = plan(lora, adapted, 80), plan(lora, adapted, 24)
    assert (roomy.recompute, tight.recompute) == (False, True)
    assert roomy.peak_bytes < 80 * GIB and tight.peak_bytes < 24 * GIB and tight.max_num_seqs < roomy.max_num_seqs

    assert plan(load_config(), seven_b, 80, 2, 8).sharding == Sharding(fsdp_size=8)
    assert plan(load_config(), seven_b, 48, 2, 8).sharding == Sharding(fsdp_size=16)
    assert plan(load_config(), seven_b, 80, 1, 2).sharding == Sharding(2, optimizer_offload=True)
    assert plan(load_config(), seven_b, 48, 1, 2).sharding.param_offload
    assert plan(load_config(["data.max_response_length=200000"]), seven_b, 80, 1, 8).sequence_parallel_size > 1
    with pytest.raises(ConfigError, match=r"28 attention heads\. Choose from \[1, 2, 4\]"):
        plan(load_config(["actor.ulysses_sequence_parallel_size=8"]), seven_b, 80, 1, 8)


def settings_table():
    """The schema's attribute docstrings, as Markdown."""
    modules = [ast.parse(file.read_text()) for file in Path(schema.__file__).parent.glob("*.py")]
    classes = [node for module in modules for node in module.body if isinstance(node, ast.ClassDef)]
    meanings = {
        (section.name, field.target.id): text.value.value
        for section in classes
        for field, text in itertools.pairwise(section.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in schema.leaf_fields().items():
        *path, name = key.split(".")
        section = schema.Config()
        for part in path:
            section = getattr(section, part)
        choices = [choice for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
        meaning = meanings[type(section).__name__, name] + (f" One of `{'`, `'.join(choices)}`." if choices else "")
        default = pydantic.TypeAdapter(object).dump_json(field.default).decode().replace('"', "")
        rows.append(f"| `{key}` | `{default}` | {meaning} |")
    return "\n".join(rows) + "\n"


def test_the_settings_page_matches_the_schema():
    assert REFERENCE.read_text().endswith(settings_table()), "run `make settings-page`"


if __name__ == "__main__":
    REFERENCE.write_text(REFERENCE.read_text().split("| Key | Default")[0] + settings_table())
