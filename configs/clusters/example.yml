# A workstation and four boards: shardprof plan --cluster configs/clusters/example.yml
#
# Profile the model once on each type of host, at one batch size. Both types here use the example
# results, so that the file works as it stands.
types:
  workstation:
    results: ../../results/vit-base-cpu.yml   # relative to this file
    memory: 8GB                               # by default, that of the profiled machine or GPU
    bandwidth: 10Gbps
    latency: 0.1ms
    hosts: [desk]
  board:
    results: ../../results/vit-base-cpu.yml
    memory: 384MiB
    bandwidth: 100Mbps
    latency: 1ms
    runtime_memory: 150MB                     # of a process with no model; by default measured
    hand_over:                                # seconds of a stage's own time, by size
      - {bytes: 1000, send_time: 0.0001, receive_time: 0.0001}
      - {bytes: 1000000, send_time: 0.001, receive_time: 0.002}
    hosts: 4                                  # named board-0 to board-3
  larger-board:
    like: board                               # as fast, and alike in all that is not stated here
    memory: 1GB
    hosts: 0                                  # raise it to see whether they are worth buying
