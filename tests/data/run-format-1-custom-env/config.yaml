env: pettingzoo/environment:Environment
env_args:
  team_reward: sum
  episode_limit: null
algo: qmix
preset: paper
steps: 240
stop_at: 120
max_wall_s: null
seed: 0
out: /tmp/example/runs/old
start_from: null
runtime: serial
redis: null
log_interval: 60
learner:
  agent: gru
  agent_args: {}
  mixer: null
  mixer_args: {}
  target: q_lambda
  target_args: {}
  loss: null
  loss_args: {}
  ensemble: 1
  hidden: 4
  mixing_width: 2
  hypernet_width: 2
  critic_width: 64
  start_action: null
  gamma: 0.99
  td_lambda: 0.6
  batch_size: 4
  episodes_per_update: 2
  sync_episodes: 200
  sync_updates: null
  greedy_every: 5
  optimiser: adam
  optimiser_eps: 1.0e-08
  lr: 0.001
  actor_lr: 0.0025
  loss_scale: 0.5
  grad_clip: 10.0
  mixers: 1
  bootstrap: double
  subset: 2
  mixer_dropout: 0.0
  device: auto
  threads: null
  precision: float32
  cache_bytes: null
  qplex:
    heads: 4
    layers: 1
  weighted:
    weight: 0.1
    width: 256
  qtran:
    greedy_weight: 1.0
    taken_weight: 0.1
  gvr:
    shaping: true
    replay: true
    adaptive: true
    alpha: 0.2
    margin: 0.1
    replay_weight: 0.1
    replay_capacity: 32
    replay_batch: 8
    critics: 5
    critic_lr: 0.001
    greedy_capacity: 64
    greedy_batch: 16
  diagnostics:
    target_error: false
    variance: false
    unseen: false
    unseen_bin: 1.0
    central_q: false
    qplex_weights: false
actors:
  count: 1
  envs: 1
  max_lead: 256
  epsilon_start: 1.0
  epsilon_finish: 0.05
  epsilon_steps: 50000
  start_deadline_s: null
  reset_deadline_s: null
  step_deadline_s: null
replay:
  capacity: 8
  shards: 1
  max_bytes: null
eval:
  interval: 120
  episodes: 2
checkpoint:
  interval_s: 60.0
supervision:
  silence_s: 60.0
  stall_s: 900.0
wandb:
  project: null
  entity: null
