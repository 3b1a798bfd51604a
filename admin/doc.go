// Package admin lets an application on package cluster be operated like the
// key-value store. On one HTTP port, beside the application's own routes, each
// host serves:
//
//   - the cluster API, which the raft-host command and package commands call;
//   - the web console at /, with traces across all hosts;
//   - Prometheus metrics at /metrics;
//   - the health checks /healthz, /readyz and grpc.health.v1.
//
// [Run] is all that most programs need. [Listen] and [Server.Serve] are its two
// halves, for a program that opens and closes its cluster itself. [New] and
// [Server.Handler] are for one that has an HTTP server already.
//
// By default only the same machine is let in. [Access] adds tokens and TLS, and
// [Require] puts the application's routes behind the same tokens. The standard
// OTEL_* variables choose what is traced, and where traces and metrics are exported.
package admin
