// UploadLocally. The caller writes each weight into memory that it shares with the server, so the
// RPC carries no bytes of it.
#pragma once

#include "server/fronts/rpc/gate.h"
#include "server/fronts/rpc/workers.h"
#include "server/metrics/metrics.h"
#include "server/weights/registry.h"

namespace blockgemm::server {

MakeHandler LocalUploadMethod(Registry& registry, Metrics& metrics, Workers& workers,
                              Workers& committers);

}  // namespace blockgemm::server
