# Three computers at home. No type names its `results`, so all take those on the command line:
#   shardprof plan r.yml --cluster configs/clusters/home.yml -c 8192 --users 4
types:
  desk: {hosts: 1, memory: 1.5GB, bandwidth: 1Gbps, latency: 0.3ms}
  mini: {hosts: 2, memory: 800MB, bandwidth: 1Gbps, latency: 0.3ms}
