# The image for servers and for the command line. Sandboxes without an image of their own see its /usr.
ARG BASE=docker.io/library/debian:trixie-slim

FROM docker.io/library/rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --locked --release --bin ax && cp target/release/ax /ax

FROM $BASE
# git clones Workspaces, and runsc is the gVisor runtime. The others are for agents.
ARG PACKAGES="ca-certificates curl git python3 runsc"
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends libcap2-bin passwd uidmap $PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/ax --no-create-home ax \
    && install --directory --owner ax --group ax /var/lib/ax
# The ids of sandboxes' users. As setuid programs, the two that map them would need more capabilities than a pod has.
# No other program may make the server's user root.
RUN echo ax:65536:65536 | tee /etc/subuid >/etc/subgid \
    && find / -xdev -type f -perm /6000 -exec chmod ug-s {} + \
    && setcap cap_setuid=ep /usr/bin/newuidmap cap_setgid=ep /usr/bin/newgidmap
COPY --from=build /ax /usr/local/bin/ax
USER 10001:10001
ENV AX_HOME=/var/lib/ax/home
# Workspaces are overlays, which cannot lie on the container's own.
VOLUME /var/lib/ax
WORKDIR /var/lib/ax
EXPOSE 8494
ENTRYPOINT ["ax"]
CMD ["serve"]
