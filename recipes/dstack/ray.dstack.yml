# A Ray cluster for gsm8k_qwen2.5_32b_megatron.sh. docs/recipes.md has the commands.
type: task
name: verl-like-ray
nodes: 2
image: lmsysorg/sglang:v1.0.1
files:
  - ../..:/opt/verl_like
env:
  - RAY_AUTH_TOKEN
  - RAY_AUTH_MODE=token
  - RAY_USAGE_STATS_ENABLED=0
commands:
  - pip install /opt/verl_like megatron-core==0.16.1 'ray[default]==2.61.0'
  - hf download Qwen/Qwen2.5-32B-Instruct
  - |
    if [ "$DSTACK_NODE_RANK" = 0 ]; then
      ray start --block --head --port=6379 --node-ip-address="$DSTACK_MASTER_NODE_IP"
    else
      # The head may still be downloading.
      until ray health-check --address="$DSTACK_MASTER_NODE_IP:6379"; do sleep 10; done
      ray start --block --address="$DSTACK_MASTER_NODE_IP:6379"
    fi
# dstack forwards it over SSH. On the machine, Ray's dashboard listens on loopback.
ports: [8265]
resources:
  gpu: H100:8
  shm_size: 32GB
  disk: 1500GB..
# A job's outputs go here. To outlast the machines, name a dstack volume instead, or set trainer.default_hdfs_dir.
volumes:
  - /opt/verl_like_runs:/root/verl_like_runs
