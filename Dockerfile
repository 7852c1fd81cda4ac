# One image for every role: the command chooses it. See docs/containers.md.
FROM python:3.11-slim-bookworm AS build
ARG EXTRAS=postgres,server,otel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY src src
RUN python -m venv /opt/sluiceway \
    && /opt/sluiceway/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --create-home sluiceway
COPY --from=build /opt/sluiceway /opt/sluiceway
COPY container/healthcheck.py /opt/sluiceway/healthcheck.py
ENV PATH=/opt/sluiceway/bin:$PATH \
    PYTHONUNBUFFERED=1
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/sluiceway
EXPOSE 8000 8050 9100
HEALTHCHECK --interval=30s --timeout=15s --start-period=60s \
    CMD ["python", "/opt/sluiceway/healthcheck.py"]
ENTRYPOINT ["sluiceway"]
CMD ["serve", "--host", "0.0.0.0"]
