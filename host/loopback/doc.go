// Package loopback starts a throwaway cluster in one process, for trying out a
// state machine. Its hosts talk QUIC on free ports of 127.0.0.1, under a new key,
// and sync to a temporary directory.
package loopback
