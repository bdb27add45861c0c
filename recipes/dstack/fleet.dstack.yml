type: fleet
name: verl-like
nodes: 2
placement: cluster
resources:
  gpu: H100:8
  disk: 1500GB..
