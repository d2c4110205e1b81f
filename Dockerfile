FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/toprank \
    && /opt/toprank/bin/pip install --no-cache-dir -c constraints.txt '.[postgres,redis,kafka]'

FROM python:3.11-slim
COPY --from=build /opt/toprank /opt/toprank
# Numba loads a cache only from a writable directory, and only on the CPU type that it was compiled for.
ENV PATH=/opt/toprank/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/var/cache/toprank \
    NUMBA_CPU_NAME=generic \
    TOPRANK_DATA=/data \
    TOPRANK_HOST=0.0.0.0 \
    TOPRANK_PORT=8080
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin toprank \
    && install -d -o toprank -g toprank -m 700 /data /var/cache/toprank
USER 10001:10001
RUN python -c "from toprank.index.memory.compiler import load_kernels; load_kernels()"
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["python", "-c", "import os, http.client as h; c = h.HTTPConnection('127.0.0.1', int(os.environ['TOPRANK_PORT'])); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["toprank"]
CMD ["serve"]
