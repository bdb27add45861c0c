"""Times GRPO steps on one GPU. `benchmarks/gpu.sh` runs it, and docs/gpu.md explains the figures.

A step is that of a real run: the engine, the reward processes, the consumer and the learner. Only checkpoints are left
out. Random weights never stop by themselves, so each response is given its length.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import gc
import json
import statistics
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.gpu_work import WORKS, Costs, settings_of, write_model, write_prompts
from verl_like.cluster.executors import open_executor
from verl_like.config.load import load_config
from verl_like.controller.consumer import Consumer
from verl_like.controller.metrics import Stopwatch
from verl_like.job import prepare_job
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.episodes import GroupTask
from verl_like.rollout.user_code import UserCode, UserPools
from verl_like.tracking.plan import describe

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
LR, GIB = 1e-6, 2**30
LEARNER_PHASES = ("ref", "old_log_prob", "update_actor")


def reward(solution_str):
    """Varies inside every group, so that no response can be skipped."""
    return zlib.crc32(solution_str.encode()) / 2**32


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def ceilings():
    """This device's operations a second in a large product, and bytes a second in a large copy."""
    side = 8192 if ON_GPU else 64
    matrix, block = (torch.randn(rows, side, device=DEVICE, dtype=torch.bfloat16) for rows in (side, 8 * side))

    def rate(work, amount):
        work()
        started = now()
        for _ in range(20):
            work()
        return 20 * amount / (now() - started)

    return rate(lambda: matrix @ matrix, 2 * side**3), rate(block.clone, 2 * block.nbytes)


@contextlib.contextmanager
def profiled(title, is_wanted=True):
    """Kernels that overlap add up to more than the time taken. PyTorch's own table would take minutes to make."""
    if not is_wanted:
        yield
        return
    activity, seconds, calls = torch.profiler.ProfilerActivity, Counter(), Counter()
    with torch.profiler.profile(activities=[activity.CUDA if ON_GPU else activity.CPU]) as profile:
        started = now()
        yield
        taken = now() - started
    for event in profile.profiler.kineto_results.events():
        if event.device_type().name == DEVICE.type.upper():
            seconds[name := event.name()] += event.duration_ns() / 1e9
            calls[name] += 1
    print(f"{title}: {taken:.3f} s, and {seconds.total():.3f} s in {calls.total()} kernels")
    for name, own in seconds.most_common(30):
        print(f"{own:8.3f} s {calls[name]:7} x {1e6 * own / calls[name]:7.1f} us  {name[:150]}")


async def time_tail(engine, work, profiles):
    """Seconds a token, for four last answers that have come half-way to the limit."""
    prompts = [(10 + row,) * (work.prompt_tokens + work.max_response // 2) for row in range(4)]

    async def seconds(num_tokens):
        started = now()
        await asyncio.gather(*(engine.generate(Request(prompt, Sampling(num_tokens), 0)) for prompt in prompts))
        return now() - started

    await seconds(2)
    num_tokens = min(work.max_response // 2, 256)
    if profiles:
        with profiled("tail"):
            await seconds(num_tokens)
    return (await seconds(num_tokens + 1) - await seconds(1)) / num_tokens


async def run_steps(work, job, workers, options):
    host, costs, (flops_per_s, bytes_per_s) = workers._host, Costs(work, job.shape), options.ceilings
    consumer = Consumer(workers, job.config, job.memory.dtype, job.attention_length, 0.0)
    generate, run_packs, flops, lengths = host.engine.generate, host.learner._run, Counter(), []

    def generate_a_length(request):
        sampling = dataclasses.replace(request.sampling, max_tokens=lengths.pop())
        return generate(dataclasses.replace(request, sampling=sampling))

    def count_flops(policy, packs, head_work):
        for pack in packs:
            families = [(family.prefix_length, family.suffix_lengths) for family in pack.families]
            flops[torch.is_grad_enabled()] += costs.flops(families, len(pack.labels), torch.is_grad_enabled())
        return run_packs(policy, packs, head_work)

    host.engine.generate, host.learner._run, steps = generate_a_length, count_flops, []
    await workers.publish_weights(0)
    for step in range(options.steps + 1 + options.profile):
        ids, timed = range(step * work.prompts, (step + 1) * work.prompts), Stopwatch()
        lengths += work.lengths(step)
        flops.clear()
        with timed("step"):
            await host.trainer.begin_step(step)
            with profiled("generation", step > options.steps), timed("gen"):
                groups = await asyncio.gather(*(workers.run_group(GroupTask(at, job.train[at])) for at in ids))
            await workers.begin_training()
            await consumer.receive(groups)
            with profiled("learner", step > options.steps):
                metrics = await consumer.train(groups, step, LR, timed)
            with timed("update_actor"):
                now()
            await workers.publish_weights(step + 1)
        assert metrics["actor/skipped_token_ratio"] == 0 and np.isfinite(metrics["actor/grad_norm"])
        sampled = np.array([[outcome.num_tokens for outcome in group.outcomes] for group in groups])
        seconds = {name: timed.metrics.get(f"timing_s/{name}", 0) for name in ("step", "gen", *LEARNER_PHASES)}
        floor = costs.generation_floor_s(sampled, flops_per_s, bytes_per_s)
        figures = {f"{name}_s": value for name, value in seconds.items()} | {
            "tokens_per_s": (sampled.sum() + sampled.size * work.prompt_tokens) / seconds["step"],
            "update_mfu": flops[True] / seconds["update_actor"] / options.peak_tflops / 1e12,
            "learner_mfu": flops.total() / sum(map(seconds.get, LEARNER_PHASES)) / options.peak_tflops / 1e12,
            "gen_roofline_share": floor / seconds["gen"],
            "step_roofline_share": (floor + flops.total() / flops_per_s) / seconds["step"],
            "graphs_compiled": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        }
        print(f"step {step}{' (warm-up)' * (step == 0)}:", show(figures), flush=True)
        steps.append(figures)
        if step == 0 and ON_GPU:
            torch.cuda.reset_peak_memory_stats()  # the compiler's trials are no part of a step

    figures = {name: statistics.mean(float(own[name]) for own in steps[1 : options.steps + 1]) for name in steps[0]}
    figures["planned_gib"] = job.memory.peak_bytes / GIB
    host.engine.generate = generate
    tail_s = await time_tail(host.engine, work, options.profile)
    return figures | {"tail_ms_per_token": 1000 * tail_s, "weight_reading_ms": 1000 * costs.weight_bytes / bytes_per_s}


def run_ours(work, folder, options):
    config, code = load_config([settings_of(work, folder), *options.overrides]), UserCode(reward, (), None)
    with UserPools(config, code) as pools, open_executor(config, pools, code) as executor:
        job = prepare_job(executor.config, executor.layout)
        assert len(job.train[0].token_ids) == work.prompt_tokens
        print(*(line for line in describe(job).splitlines() if not line.startswith("  prompt")), sep="\n", flush=True)

        async def run():
            async with executor.workers(job) as workers:
                return await run_steps(work, job, workers, options)

        return asyncio.run(run())


def run_trl(work, folder, options):
    """One step of short responses warms it up. Its own generation is transformers', so this is no headline."""
    import peft
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    step_ends, count, rank = [], work.prompts * work.responses, work.settings.get("model.lora_rank")
    micro_batch = min(options.trl_micro_batch, count)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            step_ends.append(now())

    def rewards(completions, **columns):
        return [reward(completion[0]["content"]) for completion in completions]

    settings = GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=not ON_GPU,
        bf16=ON_GPU,
        # Its fastest type. With float32 weights it would keep its keys in float32, and have no room for them.
        model_init_kwargs={"dtype": "bfloat16" if ON_GPU else "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=count // micro_batch,
        num_generations=work.responses,
        max_completion_length=work.max_response,
        beta=work.kl_coef,
        learning_rate=LR,
        max_steps=2,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list([json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()])
    adapter = peft.LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear") if rank else None
    trainer = GRPOTrainer(str(folder / "model"), rewards, settings, rows, callbacks=[Clock()], peft_config=adapter)
    generate, sampled = trainer.model.generate, []

    def generate_lengths(*args, **kwargs):
        ends = work.prompt_tokens - 1 + torch.tensor(work.lengths(1) if step_ends else [2] * count, device=DEVICE)

        def stop_at_ends(token_ids, scores):
            scores[:, 0] = torch.where(token_ids.shape[1] >= ends, 1e4, -torch.inf)
            return scores

        output = generate(*args, logits_processor=transformers.LogitsProcessorList([stop_at_ends]), **kwargs)
        sampled.append(int(((output[:, work.prompt_tokens :] == 0).int().argmax(1) + 1).sum()))
        return output

    trainer.model.generate = generate_lengths
    trainer.train()
    assert sampled[1:] == [sum(work.lengths(1))]
    seconds = step_ends[1] - step_ends[0]
    return {"step_s": seconds, "tokens_per_s": (sampled[1] + count * work.prompt_tokens) / seconds}


def show(figures):
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=[*WORKS, *(f"trl-{name}" for name, work in WORKS.items() if not work.tower)])
    parser.add_argument("overrides", nargs="*", help="further settings of ours, as key=value")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one more step, and of the tail")
    parser.add_argument("--peak-tflops", type=float, default=989, help="for MFU; the default is an H100 SXM's")
    parser.add_argument("--trl-micro-batch", type=int, default=4)
    parser.add_argument("--tiny", action="store_true", help="a smoke test, whose figures mean nothing")
    parser.add_argument("--results", type=Path, help="a file to append the figures to, as a line of JSON")
    options = parser.parse_intermixed_args()
    if not (ON_GPU or options.tiny):
        parser.error("there is no GPU; --tiny runs a smoke test on the CPU")
    transformers.logging.disable_progress_bar()
    work, run = WORKS[options.part.removeprefix("trl-")], run_trl if options.part.startswith("trl-") else run_ours
    work, options.ceilings = work.tiny() if options.tiny else work, ceilings()
    name = "smoke test" if options.tiny else torch.cuda.get_device_name()
    print(f"{options.part} on {name}: {options.ceilings[0] / 1e12:.0f} TFLOP/s, {options.ceilings[1] / 1e12:.2f} TB/s")
    with tempfile.TemporaryDirectory() as folder:
        write_model(work, Path(folder, "model"), DEVICE)
        write_prompts(work, options.steps + 2, Path(folder, "prompts.jsonl"))
        gc.collect()
        torch.cuda.empty_cache()
        figures = run(work, Path(folder), options)
    if ON_GPU:
        figures["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    print(f"RESULT {options.part} ({name}):", show(figures), flush=True)
    if options.results:
        with options.results.open("a") as file:
            print(json.dumps({"part": options.part, "device": name} | figures), file=file)


if __name__ == "__main__":
    main()
