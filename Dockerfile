# The server and the command line. With --build-arg BUILD_IMAGE=ubuntu:24.04, for the CPU only.
ARG BUILD_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY deploy/setup.sh deploy/
RUN deploy/setup.sh
COPY . .
RUN make build && deploy/bundle/stage.sh build /bundle blockgemm-server blockgemm

# The CUDA runtime is linked in, and `docker run --gpus` brings the driver.
FROM ubuntu:24.04
COPY --from=build /bundle/bin /opt/blockgemm/bin
COPY --from=build /bundle/lib /opt/blockgemm/lib
ENV PATH=/opt/blockgemm/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute
USER 65532:65532
EXPOSE 50051 9750
ENTRYPOINT ["blockgemm-server"]
CMD ["--listen", "0.0.0.0:50051", "--metrics-listen", "0.0.0.0:9750"]
