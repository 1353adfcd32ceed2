# From the checkout's root:
#   docker build -f deploy/Dockerfile -t qfleet --build-arg SIMULATORS="smax grf" .
#   docker run --init --gpus all --shm-size 1g -u "$(id -u)" -v "$PWD:/work" qfleet train env=smax/2s3z
# For StarCraft II, add starcraft and --build-arg ACCEPT_LICENCE=yes, and do not publish the image.
FROM python:3.14-slim

ARG SIMULATORS="smax"
ARG ACCEPT_LICENCE=no
ENV QFLEET_VENV=/opt/venv SC2PATH=/opt/StarCraftII PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 UV_COMPILE_BYTECODE=1

COPY . /opt/qfleet-src
RUN /opt/qfleet-src/deploy/node.sh install $SIMULATORS && rm -rf /var/lib/apt/lists/* /root/.cache

# Any user can run it, and the compiled kernels are cached next to the runs.
ENV HOME=/tmp USER=qfleet XDG_CACHE_HOME=/work/.cache
WORKDIR /work
ENTRYPOINT ["qfleet"]
