# A CPU server. From the checkout:
#   docker build -f samples/Dockerfile -t lazyllm-trt .
#   docker run -p 127.0.0.1:8000:8000 -v "$PWD/engines:/engines:ro" --stop-timeout 120 lazyllm-trt
FROM python:3.12-slim
# For the CPU operators, which are compiled for the processor that the container runs on.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY exporter exporter
COPY plugins plugins
COPY runtime runtime
COPY tools tools
RUN pip install --no-cache-dir ".[serve]"
USER nobody
EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["lazyllm-serve", "/engines", "--host", "0.0.0.0", "--port", "8000"]
