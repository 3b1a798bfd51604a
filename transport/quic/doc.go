// Package quic is the default transport: QUIC with mutual TLS 1.3, on one UDP
// socket that both listens and dials.
//
// Each transport.Conn is a QUIC stream. The control and log lanes to a peer
// share a QUIC connection, on which control goes first. The bulk lane has its
// own, so that a snapshot never fills the congestion window of a heartbeat.
// On a long path that loses packets, a bulk transfer is spread over up to 64 connections.
package quic
