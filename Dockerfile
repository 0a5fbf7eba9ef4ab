FROM python:3.12-slim AS build
# "cpu" or "gpu"; several go with commas, as in "cpu,torch". Webhooks are always there.
ARG EXTRA=cpu,s3
RUN python -m venv /opt/inferfleet
COPY . /source
RUN /opt/inferfleet/bin/pip install --no-cache-dir "/source[webhooks,${EXTRA}]"

FROM python:3.12-slim
COPY --from=build /opt/inferfleet /opt/inferfleet
# LightGBM's wheel links to the system's OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
# NVIDIA's wheels keep their libraries where the loader does not look.
RUN find /opt/inferfleet -type d -path "*/site-packages/nvidia/*" -name lib > /etc/ld.so.conf.d/inferfleet.conf \
    && ldconfig \
    && useradd --create-home --uid 10001 inferfleet
USER 10001
WORKDIR /home/inferfleet
# A volume that is mounted there takes this owner.
RUN mkdir .cache
ENV PATH=/opt/inferfleet/bin:$PATH
ENV PYTHONUNBUFFERED=1
ENV INFERFLEET_HOST=0.0.0.0
EXPOSE 8000 8001 8002
ENTRYPOINT ["inferfleet"]
CMD ["--help"]
