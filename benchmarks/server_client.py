"""Times our client beside a bare one, on one real server.

    python benchmarks/server_client.py model.path=MODEL rollout.name=vllm rollout.python=.engines/vllm/bin/python

The bare client posts ready-made bodies with aiohttp and reads the JSON. Ours is the whole `Engine.generate`.
"""

import asyncio
import json
import random
import statistics
import sys
import time

import aiohttp

from verl_like.cluster.hardware import find_device, with_detected_target
from verl_like.cluster.host import Host
from verl_like.config.load import load_config
from verl_like.config.plan import MemoryPlan
from verl_like.models.files import read_model_files
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.engines.servers.api import Leg

PATHS = {"vllm": "/inference/v1/generate", "sglang": "/generate"}
# Requests at once, tokens each, and timed rounds.
LOADS = [(64, 32, 41), (4096, 2, 3)]


async def main(config):
    files = read_model_files(config.model)
    host = Host(config, files, MemoryPlan("float32", 1, 1, False, 64, 0), find_device(config), rank=None)
    engine = await host.start_engine()
    await engine.wake()
    url, rng = engine.api._url + PATHS[config.rollout.name], random.Random(0)

    async def ours(requests):
        started = time.perf_counter()
        await asyncio.gather(*map(engine.generate, requests))
        return time.perf_counter() - started

    async def bare(requests):
        legs = (Leg(f"{rng.random()}.", r.token_ids, r.sampling, r.seed, None) for r in requests)
        bodies = [json.dumps(engine.api.generate_body(leg)) for leg in legs]
        headers = engine.api._headers | {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:

            async def post(body):
                async with session.post(url, data=body, raise_for_status=True) as reply:
                    return await reply.json()

            started = time.perf_counter()
            await asyncio.gather(*map(post, bodies))
            return time.perf_counter() - started

    try:
        for count, length, rounds in LOADS:
            prompts = [tuple(rng.choices(range(10, 100), k=24)) for _ in range(count // 8)]
            requests = [Request(prompts[seed // 8], Sampling(length), seed) for seed in range(count)]
            times = {ours: [], bare: []}
            await ours(requests[:64])
            for round_ in range(rounds):
                for client in (ours, bare)[:: (-1) ** round_]:
                    await engine.api.flush_cache()
                    times[client].append(await client(requests))
            mine, theirs = map(statistics.median, times.values())
            print(f"{count} x {length} tokens: ours {mine:.2f} s, bare {theirs:.2f} s, {mine / theirs - 1:+.1%}")
    finally:
        await host.close()


if __name__ == "__main__":
    asyncio.run(main(with_detected_target(load_config(sys.argv[1:]))))
