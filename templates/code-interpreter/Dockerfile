# The template on which E2B's code interpreter SDK runs Python. docs/reference/e2b.md says how to build and use it.
ARG BASE=python:3.13-slim
FROM $BASE

# What `run_code` can import beside the libraries that the server needs.
ARG PACKAGES="openpyxl requests scikit-learn scipy seaborn"
RUN --mount=source=requirements.txt,target=/requirements.txt \
    python3 -m pip install --no-cache-dir --root-user-action ignore --requirement /requirements.txt $PACKAGES

RUN id user || useradd --create-home --shell /bin/bash user
COPY --chmod=u=rwX,go=rX --exclude=Dockerfile . /opt/code-interpreter/
USER user
WORKDIR /home/user
# Matplotlib looks for fonts the first time that it is imported.
RUN python3 -c "import matplotlib.pyplot"

LABEL ax.io/e2b-start="exec python3 /opt/code-interpreter/server.py" \
      ax.io/e2b-ready="bash -c ': </dev/tcp/127.0.0.1/49999'"
