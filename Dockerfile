# Builds one of two images. See docs/kubernetes.md.
#   docker build -t distobs .
#     distobs with a Python of its own, in /distobs. An init container copies that folder into a Pod.
#   docker build --build-arg BASE=your-training-image -t your-training-image:distobs .
#     distobs on top of an image that has Python 3.10 or later, whose torch it leaves alone.
ARG BASE=""
ARG BUILDER=mambaorg/micromamba:2
ARG SYSTEM=debian:bookworm-slim

FROM ${BUILDER} AS builder
USER root
COPY . /tmp/project
RUN bash /tmp/project/image/build.sh

FROM ${SYSTEM} AS installed
COPY --from=builder /distobs /distobs
ENV PATH=/distobs/bin:/distobs/python/bin:/usr/sbin:/usr/bin:/sbin:/bin

FROM ${BASE:-scratch} AS installed-on-base
USER root
RUN --mount=type=bind,target=/tmp/distobs \
    PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir /tmp/distobs

FROM installed${BASE:+-on-base}
# A number, because the kubelet cannot tell from a name that a user is not root.
USER 65532:65532
ENV HOME=/tmp USER=distobs
EXPOSE 26000
CMD ["distobs", "serve"]
