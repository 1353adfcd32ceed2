# qfleet on AWS. From the checkout's root: ray up deploy/cluster.yaml. docs/cluster.md has the steps.
metadata:
  # Edit the lines marked EDIT. The first two take the outputs of deploy/aws-stack.yaml.
  security_group: &security_group sg-EDIT  # EDIT
  profile: &profile >-  # EDIT: the bucket, the number of concurrent runs, and each learner's GPU fraction
    qfleet-src/deploy/node.sh profile QFLEET_RUNS=s3://EDIT/runs
    QFLEET_SWEEP='{concurrent: 4, gpus: 0.25, learner_resource: steady, actor_resource: spot}'
  region: &region us-east-1  # EDIT
  # Blizzard's license: https://blzdistsc2-a.akamaihd.net/AI_AND_MACHINE_LEARNING_LICENSE.html
  install: &install ACCEPT_LICENCE=no qfleet-src/deploy/node.sh install aws starcraft grf smax  # EDIT

cluster_name: qfleet
auth_mode: token
max_workers: 5
idle_timeout_minutes: 10

provider:
  type: aws
  region: *region
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      <<: &node
        ImageId: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
        # By default, Ray opens ssh to all addresses, and gives the head full access to EC2 and S3.
        SecurityGroupIds: [*security_group]
        IamInstanceProfile: {Name: qfleet-worker}
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: qfleet-head}
  learners:  # On-demand; also hosts the shards. One H100: smaller GPUs lack the shared memory for the float32 kernels.
    min_workers: 0
    max_workers: 1
    resources: {CPU: 16, GPU: 1, steady: 1}
    node_config:
      <<: *node
      InstanceType: p5.4xlarge
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
  actors:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 64, spot: 1}
    node_config:
      <<: *node
      InstanceType: c6i.16xlarge
      InstanceMarketOptions: {MarketType: spot}

# Ray reads every file that it mounts, so the checkout is listed without its .venv and its runs.
file_mounts:
  ~/qfleet-src/qfleet: ./qfleet
  ~/qfleet-src/cluster: ./cluster
  ~/qfleet-src/actors: ./actors
  ~/qfleet-src/learner: ./learner
  ~/qfleet-src/replay_service: ./replay_service
  ~/qfleet-src/protos: ./protos
  ~/qfleet-src/deploy: ./deploy
  ~/qfleet-src/examples: ./examples
  ~/qfleet-src/scripts: ./scripts
  ~/qfleet-src/pyproject.toml: ./pyproject.toml
  ~/qfleet-src/constraints.txt: ./constraints.txt
  ~/qfleet-src/LICENSE: ./LICENSE
  ~/qfleet-src/Makefile: ./Makefile
  ~/qfleet-src/README.md: ./README.md
  ~/qfleet-src/.python-version: ./.python-version
rsync_exclude: ["**/__pycache__"]

setup_commands: [*install, *profile]
head_setup_commands:
  - qfleet-src/deploy/node.sh install-monitoring
head_start_ray_commands:
  - qfleet-src/deploy/node.sh head  # ray start --head --autoscaling-config, and qfleet monitor
worker_start_ray_commands:
  - qfleet-src/deploy/node.sh worker
