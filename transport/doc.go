// Package transport is the contract between a host and the network.
//
// A [Transport] gives authenticated, reliable streams of bytes on three lanes.
// It knows nothing of Raft: the host adds its own handshake, frames, liveness
// and redialling on top. Packages quic, tcp and memory implement the contract,
// and package transporttest checks any implementation against it.
package transport
